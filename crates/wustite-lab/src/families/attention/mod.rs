//! Attention, and the merge of its states.

mod accuracy;
mod edges;
mod fixture;
mod general;
mod invariance;
mod problem;
mod refusals;
mod states;
mod steps;
mod table;
mod timing;
mod trees;

pub use self::timing::{benches, host_us, planning_us, range_benches};
use crate::harness::{Gate, Level};

pub fn gates() -> Vec<Gate> {
    let also_in_graph = [
        Gate::device("attention/decode", accuracy::decode),
        Gate::device("attention/mixed", accuracy::mixed_batch).both_sets(),
        Gate::device("attention/equal-prompts", steps::equal_prompts),
        Gate::device("attention/batch-invariant", invariance::any_batch).both_sets(),
        Gate::device("attention/bad-metadata", refusals::metadata),
        Gate::device("attention/fp8-prompts", general::fp8_prompts),
        Gate::device("attention/tree-window", trees::window_counts_depth).both_sets(),
        Gate::device("attention/bad-parents", trees::bad_parents),
        Gate::device("attention/wide-merge", general::wide_merge).both_sets(),
        Gate::device("attention/merge-states", states::merge),
    ];
    let others = [
        Gate::device("attention/prefill", accuracy::prefill),
        Gate::device("attention/types-and-head-sizes", accuracy::types_and_head_sizes),
        Gate::device("attention/output-gate", general::gate).both_sets(),
        Gate::device("attention/groups", accuracy::groups),
        Gate::device("attention/layouts", accuracy::layouts),
        Gate::device("attention/shared-pages", accuracy::shared_pages),
        Gate::device("attention/options", accuracy::options),
        Gate::device("attention/many-requests", accuracy::many_requests),
        Gate::device("attention/several-layers", steps::several_layers),
        Gate::device("attention/sweep", accuracy::sweep),
        Gate::device("attention/fp8", general::fp8),
        Gate::device("attention/fp8-example", general::fp8_example),
        Gate::device("attention/fp8-needle", general::fp8_needle),
        Gate::device("attention/extreme-scales", general::extreme_scales),
        Gate::device("attention/bad-scales", general::bad_scales),
        Gate::device("attention/other-head-sizes", general::head_sizes),
        Gate::device("attention/unequal-prompts", general::unequal_prompts),
        Gate::device("attention/latent", general::latent),
        Gate::device("attention/trees", trees::forests),
        Gate::device("attention/sweep-of-options", general::sweep),
        Gate::device("attention/invariant-options", invariance::options),
        Gate::device("attention/invariant-shapes", invariance::shapes),
        Gate::device("attention/invariant-splits", invariance::splits),
        Gate::device("attention/invariant-sweep", invariance::sweep).large_only(),
        Gate::device("attention/varies-by-default", invariance::varies_by_default).with_busy_workers(),
        Gate::device("attention/lacking", general::refusals),
        Gate::device("attention/workloads", accuracy::workloads).large_only(),
        Gate::device("attention/unused-slots", edges::unused_slots),
        Gate::device("attention/all-bits-set", edges::all_bits_set),
        Gate::device("attention/very-negative-scores", edges::very_negative_scores),
        Gate::device("attention/rising-scores", edges::rising_scores),
        Gate::device("attention/rows-without-keys", edges::rows_without_keys),
        Gate::device("attention/fused-buffer", edges::fused_buffer),
        Gate::device("attention/high-pages", edges::high_pages).large_only(),
        Gate::device("attention/repeatable", edges::repeatable).gpu_only(),
        Gate::device("attention/bad-arguments", refusals::arguments),
        Gate::device("attention/workspace", refusals::workspace).kernels_only(),
        Gate::new(Level::Lifecycle, "attention/unseen-step", refusals::unseen_step).kernels_only(),
        Gate::new(Level::Lifecycle, "attention/queued-steps", steps::queued_steps),
        Gate::new(Level::Graph, "attention/shrinking-batch", steps::shrinking_batch),
        Gate::new(Level::Graph, "attention/later-steps", refusals::later_steps),
        Gate::new(Level::Graph, "attention/changing-lengths", steps::changing_lengths),
        Gate::new(Level::Graph, "attention/invariant-replays", steps::changing_segments),
    ];
    let in_graph = also_in_graph.each_ref().map(Gate::in_graph);
    also_in_graph.into_iter().chain(others).chain(in_graph).collect()
}
