//! The scheduler against a stand-in model whose next token is a hash of all that its page table leads to.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const PAGE: usize = 4;
const VOCABULARY: u32 = 12;
const END: u32 = 11;

fn next_token(context: impl Iterator<Item = u32>, seed: u64) -> u32 {
    let hash = context
        .fold(seed, |hash, token| (hash.rotate_left(23) ^ u64::from(token + 1)).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    (hash >> 40) as u32 % VOCABULARY
}

fn answer_alone(request: &Request, sample: usize) -> Vec<u32> {
    let mut tokens = request.prompt.clone();
    for _ in 0..request.max_tokens.unwrap() {
        tokens.push(next_token(tokens.iter().copied(), request.sampling.seed + sample as u64));
        if !request.ignore_eos && tokens.last() == Some(&END) {
            break;
        }
    }
    tokens.split_off(request.prompt.len())
}

/// Drives the scheduler as the engine does, with one step always in flight.
struct Harness {
    scheduler: Scheduler,
    slots: Vec<u32>,
    /// The step in flight and what it sampled, or `None` if it is to fault.
    in_flight: (Step, Option<Vec<u32>>),
}

impl Harness {
    fn new(pages: usize, max_sequences: usize, max_batched_tokens: usize, prefix_caching: bool) -> Self {
        let limits = Limits { vocabulary: VOCABULARY as usize, context: 1000, cache_tokens: pages * PAGE };
        let settings = Settings { max_sequences, max_batched_tokens, prefix_caching, end_tokens: vec![END], limits };
        let scheduler = Scheduler::new(settings, KvPager::new(pages, PAGE).unwrap());
        Self { scheduler, slots: vec![0; pages * PAGE], in_flight: (Step::default(), Some(Vec::new())) }
    }

    fn step(&mut self, fault: bool) -> Vec<Event> {
        let mut step = Step::default();
        self.scheduler.plan(&mut step).unwrap();
        assert!(step.inputs.len() <= self.scheduler.settings.max_batched_tokens);
        assert!(step.rows.len() <= self.scheduler.settings.max_sequences);
        let (finished, sampled) = std::mem::replace(&mut self.in_flight, (Step::default(), Some(Vec::new())));
        let mut events = Vec::new();
        let Some(sampled) = sampled else {
            self.scheduler.void(&finished, "planted", &mut events).unwrap();
            return events;
        };
        let tokens = (!fault || step.rows.is_empty()).then(|| self.run(&step, &sampled));
        self.in_flight = (step, tokens);
        for (row, &id) in finished.rows.iter().zip(&sampled) {
            let token = Token { id, logprob: 0.0, alternatives: Vec::new() };
            events.extend(self.scheduler.finish_row(row, Some(token)).unwrap());
        }
        events
    }

    fn run(&mut self, step: &Step, sampled: &[u32]) -> Vec<u32> {
        let pager = self.scheduler.pager();
        for copy in &step.copies {
            let source = copy.source as usize * PAGE;
            self.slots.copy_within(source..source + copy.tokens, copy.target as usize * PAGE);
        }
        let targets = step.rows.iter().flat_map(|row| pager.slots(row.pages, row.positions.clone()).unwrap());
        for (slot, input) in targets.zip(&step.inputs) {
            assert_eq!(pager.ref_counts()[slot as usize / PAGE], 1, "a write to a shared page");
            self.slots[slot as usize] = match *input {
                Input::Known(token) => token,
                Input::Sampled(row) => sampled[row],
            };
        }
        let context = |row: &Row| pager.slots(row.pages, 0..row.positions.end).unwrap().map(|s| self.slots[s as usize]);
        step.rows.iter().map(|row| next_token(context(row), row.sampling.seed)).collect()
    }

    fn drain(&mut self, mut each: impl FnMut(Event)) {
        for _ in 0..1_000_000 {
            if self.scheduler.is_idle() {
                return assert_eq!(self.scheduler.statistics().used_pages, 0);
            }
            self.step(false).into_iter().for_each(&mut each);
        }
        panic!("some request never ends");
    }
}

#[derive(Clone, Debug)]
enum Action {
    Add(Request),
    Cancel(u64),
    Step { fault: bool },
}

fn action() -> impl Strategy<Value = Action> {
    // Prompts are cut from three texts, so that they share prefixes.
    let request = (0..3u32, 1..20u32, 1..12usize, 1..4usize, 0..3u64, any::<bool>());
    let add = request.prop_map(|(text, length, answer, samples, seed, ignore_eos)| {
        let prompt: Vec<u32> = (0..length).map(|at| (at + text * (at / 5)) % END).collect();
        let request = Request::new(prompt).max_tokens(answer).samples(samples).ignore_eos(ignore_eos);
        Action::Add(request.sampling(Sampling::greedy().seed(seed)))
    });
    let step = prop::bool::weighted(0.03).prop_map(|fault| Action::Step { fault });
    prop_oneof![3 => add, 1 => (0..20u64).prop_map(Action::Cancel), 10 => step]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn answers_equal_those_of_running_alone(
        (pages, sequences, budget, caching) in (4..20usize, 1..7usize, 1..24usize, any::<bool>()),
        actions in prop::collection::vec(action(), 1..90),
    ) {
        let mut harness = Harness::new(pages, sequences, budget, caching);
        let mut owed: BTreeMap<Key, Vec<u32>> = BTreeMap::new();
        let settle = |owed: &mut BTreeMap<Key, Vec<u32>>, event: Event| {
            let key = (event.request, event.sample);
            let rest = owed.get_mut(&key).expect("an event after the end");
            if let Some(token) = event.token {
                assert_eq!(token.id, rest.remove(0));
                assert_eq!(event.finish.is_some(), rest.is_empty());
            }
            if event.finish.is_some() {
                owed.remove(&key);
            }
        };
        for action in actions {
            match action {
                Action::Add(request) => {
                    let added = harness.scheduler.add(&request);
                    assert_eq!(added.is_ok(), request.prompt.len() + request.max_tokens.unwrap() <= pages * PAGE);
                    if let Ok(id) = added {
                        owed.extend((0..request.samples).map(|sample| ((id, sample), answer_alone(&request, sample))));
                    }
                }
                Action::Cancel(id) => {
                    let before = owed.len();
                    owed.retain(|key, _| key.0 != RequestId(id));
                    assert_eq!(harness.scheduler.cancel(RequestId(id), 0..usize::MAX).unwrap(), owed.len() < before);
                }
                Action::Step { fault } => harness.step(fault).into_iter().for_each(|event| settle(&mut owed, event)),
            }
        }
        harness.drain(|event| settle(&mut owed, event));
        assert!(owed.is_empty());
        let Scheduler { cache, pager, .. } = &mut harness.scheduler;
        assert!(cache.make_room(pager, pages).unwrap());
    }
}

#[test]
fn a_fault_fails_its_own_step_and_only_delays_the_one_behind() {
    let mut harness = Harness::new(16, 4, 16, true);
    let request = Request::new([1, 2, 3, 4, 5]).max_tokens(3).ignore_eos(true);
    let faulty = harness.scheduler.add(&request).unwrap();
    harness.step(true);
    harness.scheduler.add(&request).unwrap();
    let failure = Event { request: faulty, sample: 0, token: None, finish: Some(Finish::Failed("planted".into())) };
    assert_eq!(harness.step(false), [failure]);
    let mut answer = Vec::new();
    harness.drain(|event| answer.push(event.token.unwrap().id));
    assert_eq!(answer, answer_alone(&request, 0));
}

#[test]
fn samples_share_their_prompt_without_the_prefix_cache() {
    let mut harness = Harness::new(16, 4, 8, false);
    harness.scheduler.add(&Request::new([3; 18]).max_tokens(5).ignore_eos(true).samples(4)).unwrap();
    harness.drain(drop);
    assert_eq!(harness.scheduler.statistics().reused_tokens, 3 * 17);
}

/// The pages of a prompt are evicted from its end, and the least recently used prompt loses them first.
#[test]
fn the_prefix_cache_keeps_what_is_likeliest_to_return() {
    let mut harness = Harness::new(8, 4, 64, true);
    let mut reused = |token| {
        let before = harness.scheduler.statistics().reused_tokens;
        harness.scheduler.add(&Request::new([token; 13]).max_tokens(1)).unwrap();
        harness.drain(drop);
        harness.scheduler.statistics().reused_tokens - before
    };
    assert_eq!([1, 2, 1, 3, 1, 2].map(&mut reused), [0, 0, 12, 0, 12, 4]);
}

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes unchanged to the system allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// This thread's CPU time, and all the bytes that it allocates, to serve requests that arrive at once.
fn cost_of(requests: u32) -> (Duration, usize) {
    let (start, allocated) = (cpu_time::ThreadTime::now(), ALLOCATED.get());
    let mut harness = Harness::new(256, 32, 128, true);
    for index in 0..requests {
        let prompt: Vec<u32> = (0..24).map(|at| (index >> (at % 12)) % END).collect();
        harness.scheduler.add(&Request::new(prompt).max_tokens(16).ignore_eos(true)).unwrap();
    }
    for index in (0..requests).step_by(10) {
        harness.scheduler.cancel(RequestId(index.into()), 0..1).unwrap();
    }
    harness.drain(drop);
    assert!(harness.scheduler.statistics().preemptions > 0);
    (start.elapsed(), ALLOCATED.get() - allocated)
}

#[test]
fn time_and_memory_grow_no_faster_than_the_requests() {
    let [small, large] = [1_000, 10_000].map(|requests| (0..3).map(|_| cost_of(requests)).min().unwrap());
    println!("1,000 requests: {small:?}; 10,000: {large:?}");
    assert!(large.0 < small.0 * 20, "ten times the requests took {:?} against {:?}", large.0, small.0);
    assert!(large.1 < small.1 * 11, "ten times the requests took {} bytes against {}", large.1, small.1);
}
