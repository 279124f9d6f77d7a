//! Decides which graphs share an executable, and keeps each executable loaded with the graph about to run.
//!
//! Captures that are equal to the byte are one *program*. Programs with the same key share an *executable*, which
//! holds one of them at a time. Programs are numbered, and no number is used twice, so an executable cannot mistake a
//! new graph for a destroyed one that had the same handle.

use std::collections::BTreeMap;
use std::time::Instant;

use super::signature::{Node, Signature};
use super::{Folding, GraphStats, NodeCounts, Refusal};

/// The driver calls that folding needs. Dropping a graph or an executable destroys it.
pub(super) trait Driver {
    type Graph;
    type Executable;
    type Stream;
    type Error;

    /// With `describe` off, the nodes are only to be counted.
    fn nodes(&self, graph: &Self::Graph, describe: bool) -> Result<Vec<Node>, Self::Error>;
    /// Makes a graph that the caller only lent into one that can be kept.
    fn keep(&self, graph: Self::Graph) -> Result<Self::Graph, Self::Error>;
    fn instantiate(&self, graph: &Self::Graph) -> Result<Self::Executable, Self::Error>;
    /// Loads `graph` into `executable`, unless the driver refuses. Launches already made are not affected.
    fn update(&self, executable: &mut Self::Executable, graph: &Self::Graph) -> Result<Option<Refusal>, Self::Error>;
    fn upload(&self, executable: &Self::Executable, stream: &Self::Stream) -> Result<(), Self::Error>;
    fn launch(&self, executable: &Self::Executable, stream: &Self::Stream) -> Result<(), Self::Error>;
}

/// One capture's place in a [`Folder`]. It goes back through [`Folder::remove`].
#[derive(Debug)]
pub(super) struct Member {
    program: u64,
    shape: usize,
    pub nodes: NodeCounts,
}

struct Program<D: Driver> {
    /// What it takes to share. A program without it has an executable to itself, always loaded.
    source: Option<(Signature, D::Graph)>,
    executable: u64,
    members: usize,
}

struct Executable<D: Driver> {
    handle: D::Executable,
    /// The program that a launch would run. `None` after an update that did not succeed.
    loaded: Option<u64>,
    programs: usize,
}

pub(super) struct Folder<D: Driver> {
    executables: BTreeMap<u64, Executable<D>>,
    programs: BTreeMap<u64, Program<D>>,
    driver: D,
    folding: Folding,
    last_id: u64,
    stats: GraphStats,
}

impl<D: Driver> Folder<D> {
    pub fn new(driver: D, folding: Folding) -> Self {
        let stats = GraphStats::default();
        Self { executables: BTreeMap::new(), programs: BTreeMap::new(), driver, folding, last_id: 0, stats }
    }

    pub fn stats(&self) -> GraphStats {
        GraphStats { executables: self.executables.len(), ..self.stats.clone() }
    }

    pub fn add(&mut self, graph: D::Graph, shape: &str) -> Result<Member, D::Error> {
        let shares = self.folding != Folding::Off;
        let listed = self.driver.nodes(&graph, shares)?;
        let mut nodes = NodeCounts::default();
        nodes.add(&listed);
        let signature = if shares { Signature::of(&listed) } else { None };
        let program = match signature.as_ref().and_then(|signature| self.join_identical(signature)) {
            Some(program) => program,
            None => self.add_program(signature, graph)?,
        };
        Ok(Member { program, shape: self.stats.count_capture(shape), nodes })
    }

    pub fn remove(&mut self, member: &Member) {
        let Some(program) = self.programs.get_mut(&member.program) else { return };
        program.members -= 1;
        if program.members == 0 {
            let executable = program.executable;
            self.leave(executable);
            self.programs.remove(&member.program);
        }
    }

    /// Does now whatever the member's next launch would have to do first.
    pub fn prepare(&mut self, member: &Member, stream: &D::Stream) -> Result<(), D::Error> {
        let executable = self.load(member)?;
        self.driver.upload(&self.executables[&executable].handle, stream)
    }

    pub fn launch(&mut self, member: &Member, stream: &D::Stream) -> Result<(), D::Error> {
        let executable = self.load(member)?;
        self.driver.launch(&self.executables[&executable].handle, stream)?;
        self.stats.shapes[member.shape].replays += 1;
        Ok(())
    }

    fn join_identical(&mut self, signature: &Signature) -> Option<u64> {
        let (&id, program) = self.programs.iter_mut().find(|(_, program)| program.signature() == Some(signature))?;
        program.members += 1;
        self.stats.identical += 1;
        Some(id)
    }

    fn add_program(&mut self, signature: Option<Signature>, graph: D::Graph) -> Result<u64, D::Error> {
        let id = self.next_id();
        let Some(signature) = signature else {
            let handle = instantiate(&self.driver, &graph, &mut self.stats)?;
            let executable = self.insert_executable(handle, id);
            self.programs.insert(id, Program { source: None, executable, members: 1 });
            return Ok(id);
        };
        let graph = self.driver.keep(graph)?;
        let executable = match self.probe(id, &signature, &graph)? {
            Some(shared) => shared,
            None => {
                let handle = instantiate(&self.driver, &graph, &mut self.stats)?;
                self.insert_executable(handle, id)
            }
        };
        self.programs.insert(id, Program { source: Some((signature, graph)), executable, members: 1 });
        Ok(id)
    }

    /// Tries the executable of the newest program with the same key, and no other: neighbouring buckets are the
    /// likeliest to be compatible, and a refusal must cost one probe.
    fn probe(&mut self, id: u64, signature: &Signature, graph: &D::Graph) -> Result<Option<u64>, D::Error> {
        let same_key = |other: &Signature| {
            other.structure == signature.structure
                && (self.folding == Folding::Coarse || other.extents == signature.extents)
        };
        let candidate = self.programs.values().rev().find(|program| program.signature().is_some_and(same_key));
        let Some(shared) = candidate.map(|program| program.executable) else { return Ok(None) };
        let executable = self.executables.get_mut(&shared).expect("a program's executable is alive");
        self.stats.probes += 1;
        if !executable.update(&self.driver, id, graph, &mut self.stats)? {
            return Ok(None);
        }
        executable.programs += 1;
        Ok(Some(shared))
    }

    /// Returns an executable that holds the member's program.
    fn load(&mut self, member: &Member) -> Result<u64, D::Error> {
        let program = &self.programs[&member.program];
        let current = program.executable;
        let executable = self.executables.get_mut(&current).expect("a program's executable is alive");
        let Some((_, graph)) = program.source.as_ref().filter(|_| executable.loaded != Some(member.program)) else {
            return Ok(current);
        };
        let start = Instant::now();
        if executable.update(&self.driver, member.program, graph, &mut self.stats)? {
            self.stats.updates += 1;
            self.stats.update_time += start.elapsed();
            self.stats.shapes[member.shape].updates += 1;
            return Ok(current);
        }
        // The probe passed in one direction, from one program. That promised nothing about this switch.
        let handle = instantiate(&self.driver, graph, &mut self.stats)?;
        let own = self.insert_executable(handle, member.program);
        self.programs.entry(member.program).and_modify(|program| program.executable = own);
        self.leave(current);
        Ok(own)
    }

    fn insert_executable(&mut self, handle: D::Executable, program: u64) -> u64 {
        let id = self.next_id();
        self.executables.insert(id, Executable { handle, loaded: Some(program), programs: 1 });
        id
    }

    fn leave(&mut self, id: u64) {
        let Some(executable) = self.executables.get_mut(&id) else { return };
        executable.programs -= 1;
        if executable.programs == 0 {
            self.executables.remove(&id);
        }
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

impl<D: Driver> Program<D> {
    fn signature(&self) -> Option<&Signature> {
        self.source.as_ref().map(|(signature, _)| signature)
    }
}

impl<D: Driver> Executable<D> {
    /// Whether the driver took the update.
    fn update(&mut self, driver: &D, program: u64, graph: &D::Graph, stats: &mut GraphStats) -> Result<bool, D::Error> {
        // An update that stops halfway may leave a mixture of two programs.
        self.loaded = None;
        match driver.update(&mut self.handle, graph)? {
            None => self.loaded = Some(program),
            Some(refusal) => *stats.refusals.entry(refusal).or_default() += 1,
        }
        Ok(self.loaded.is_some())
    }
}

fn instantiate<D: Driver>(driver: &D, graph: &D::Graph, stats: &mut GraphStats) -> Result<D::Executable, D::Error> {
    let start = Instant::now();
    let handle = driver.instantiate(graph)?;
    stats.instantiate_time += start.elapsed();
    Ok(handle)
}
