//! Makes a test named `target::family/subject` of every gate on every target. With no GPU, its tests are ignored.

use std::sync::Mutex;

use libtest_mimic::{Arguments, Trial};
use wustite_lab::families;
use wustite_lab::harness::{Level, Outcome, Target, coverage};

static OUTCOMES: Mutex<Vec<Outcome>> = Mutex::new(Vec::new());

fn main() {
    families::runtime::lose_device_if_asked();
    let mut trials = Vec::new();
    for target in [Target::Cpu, Target::Emulator, Target::EmulatorPortable, Target::Gpu, Target::GpuPortable] {
        let absent = target.open().is_err();
        for gate in families::gates() {
            if gate.level_on(target, true).is_some() && (gate.both_sets || target != Target::EmulatorPortable) {
                let trial = Trial::test(format!("{target}::{}", gate.name), move || {
                    let outcome = gate.run(target, &target.open()?, true);
                    OUTCOMES.lock()?.push(outcome.clone());
                    outcome.failure.map_or(Ok(()), |failure| Err(failure.into()))
                });
                trials.push(trial.with_ignored_flag(absent));
            }
        }
    }
    let mut arguments = Arguments::from_args();
    if Target::Gpu.open().is_ok() {
        // The large cases do not fit on one card together.
        arguments.test_threads.get_or_insert(1);
    }
    let conclusion = libtest_mimic::run(&arguments, trials);
    conclusion.exit_if_failed();
    if conclusion.num_passed > 0 && conclusion.num_filtered_out == 0 {
        let outcomes = OUTCOMES.lock().expect("no test panicked");
        for target in [Target::Emulator, Target::Gpu, Target::GpuPortable].into_iter().filter(|on| on.open().is_ok()) {
            assert_eq!(coverage::every_kernel(Level::Device, target, &outcomes).expect("it has kernels").failure, None);
        }
    }
}
