//! `wustite-lab gates`.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};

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
    /// Of the selected gates, run only those whose number, counting from 0, leaves I when divided by N.
    #[arg(long, value_name = "I/N")]
    pub shard: Option<Shard>,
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

/// One of `count` groups that share out a list of gates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    pub index: usize,
    pub count: usize,
}

impl Shard {
    pub const WHOLE: Self = Self { index: 0, count: 1 };
    pub const MOST_GATES: usize = 10;

    /// As few as can hold so many gates.
    pub fn for_gates(gates: usize) -> impl Iterator<Item = Self> {
        let count = gates.div_ceil(Self::MOST_GATES);
        (0..count).map(move |index| Self { index, count })
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

impl FromStr for Shard {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (index, count) = text.split_once('/').context("expected I/N, such as 0/4")?;
        let (index, count) = (index.parse()?, count.parse()?);
        ensure!(index < count, "I must be less than N");
        Ok(Self { index, count })
    }
}

impl Args {
    pub(super) fn selected(&self, target: Target) -> Vec<Gate> {
        let wanted = |gate: &Gate| {
            let level = gate.level_on(target, !self.small);
            level.is_some_and(|level| self.level.is_empty() || self.level.contains(&level))
                && matches(&self.filters, &gate.name)
                && (self.skip.is_empty() || !matches(&self.skip, &gate.name))
        };
        let Shard { index, count } = self.shard.unwrap_or(Shard::WHOLE);
        families::gates().into_iter().filter(wanted).skip(index).step_by(count).collect()
    }

    fn selects_every_device_gate(&self) -> bool {
        self.filters.is_empty()
            && self.skip.is_empty()
            && self.shard.is_none()
            && (self.level.is_empty() || self.level.contains(&Level::Device))
    }

    /// Runs the selected gates, with a line for each.
    fn outcomes(&self) -> Result<Vec<Outcome>> {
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
