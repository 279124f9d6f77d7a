//! `wustite-lab gates`.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::{matches, write_json};
use crate::families;
use crate::harness::{Gate, Level, Outcome, Target, coverage};

#[derive(Clone, Debug, Default, clap::Args)]
pub struct Args {
    /// Run only gates whose `family/subject` holds one of these.
    pub filters: Vec<String>,
    /// Where to run them.
    #[arg(long, value_delimiter = ',', default_value = "gpu")]
    pub on: Vec<Target>,
    /// Run only these claim levels.
    #[arg(long, value_delimiter = ',')]
    pub level: Vec<Level>,
    /// Leave out gates whose name holds one of these.
    #[arg(long, value_delimiter = ',')]
    pub skip: Vec<String>,
    /// On a GPU, run only the small cases: for use under a sanitizer.
    #[arg(long)]
    pub small: bool,
    /// Name the gates without running them.
    #[arg(long)]
    pub list: bool,
    /// Write every outcome to this file.
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
}

impl Args {
    fn selected(&self, target: Target) -> Vec<Gate> {
        let wanted = |gate: &Gate| {
            let level = gate.level_on(target, !self.small);
            level.is_some_and(|level| self.level.is_empty() || self.level.contains(&level))
                && matches(&self.filters, &gate.name)
                && (self.skip.is_empty() || !matches(&self.skip, &gate.name))
        };
        families::gates().into_iter().filter(wanted).collect()
    }

    fn selects_every_device_gate(&self) -> bool {
        self.filters.is_empty()
            && self.skip.is_empty()
            && (self.level.is_empty() || self.level.contains(&Level::Device))
    }

    /// Runs the selected gates, with a line for each.
    pub fn outcomes(&self) -> Result<Vec<Outcome>> {
        let mut outcomes = Vec::new();
        for &target in &self.on {
            let mut device = target.open()?;
            for gate in self.selected(target) {
                let outcome = gate.run(target, &device, !self.small);
                println!("{outcome}");
                if outcome.failure.is_some() {
                    // A lost device would fail every later gate for this one's fault.
                    device = target.open().unwrap_or(device);
                }
                outcomes.push(outcome);
            }
            if target != Target::Cpu && self.selects_every_device_gate() {
                let outcome = coverage::every_kernel(Level::Device, target, &outcomes)?;
                println!("{outcome}");
                outcomes.push(outcome);
            }
        }
        Ok(outcomes)
    }

    pub fn run(&self) -> Result<()> {
        if self.list {
            for &target in &self.on {
                self.selected(target).iter().for_each(|gate| println!("{target:18}{}", gate.name));
            }
            return Ok(());
        }
        let outcomes = self.outcomes()?;
        ensure!(!outcomes.is_empty(), "no gate matches; --list names them");
        self.json.iter().try_for_each(|path| write_json(path, &outcomes))?;
        let failed = outcomes.iter().filter(|outcome| outcome.failure.is_some()).count();
        println!("{} passed, {failed} failed", outcomes.len() - failed);
        ensure!(failed == 0, "{failed} of {} gates failed", outcomes.len());
        Ok(())
    }
}
