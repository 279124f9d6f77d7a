//! Makes a test named `target::family/subject` of every gate on every target. With no GPU, its tests are ignored.

use libtest_mimic::{Arguments, Trial};
use wustite_lab::families;
use wustite_lab::harness::Target;

fn main() {
    families::runtime::lose_device_if_asked();
    let mut trials = Vec::new();
    for target in [Target::Cpu, Target::Emulator, Target::EmulatorPortable, Target::Gpu, Target::GpuPortable] {
        let absent = target.open().is_err();
        for gate in families::gates() {
            if gate.level_on(target, true).is_some() && (gate.both_sets || target != Target::EmulatorPortable) {
                let trial = Trial::test(format!("{target}::{}", gate.name), move || {
                    gate.run(target, &target.open()?, true).failure.map_or(Ok(()), |failure| Err(failure.into()))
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
    libtest_mimic::run(&arguments, trials).exit();
}
