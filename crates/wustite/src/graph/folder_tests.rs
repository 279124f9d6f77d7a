//! The folder against a driver that refuses and fails on cue, and is as unhelpful as a real one may be: an update that
//! does not succeed scrambles the executable, and one that does keeps the old cluster size without a word.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet, VecDeque};
use std::rc::Rc;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::folder::{Driver, Folder, Member};
use super::signature::{Node, NodeKind};
use super::{Folding, Refusal};

/// A graph of one node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Work {
    cluster: u8,
    grid: u8,
    address: u8,
    opaque: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Answer {
    Accept,
    Refuse,
    Fail,
}

#[derive(Debug, PartialEq)]
struct Failure;

#[derive(Default)]
struct Fake {
    /// One for each call. When they run out, every call is accepted.
    answers: RefCell<VecDeque<Answer>>,
    /// Cloned by every graph and executable, to count those alive.
    graphs: Rc<()>,
    executables: Rc<()>,
    refusals: Cell<u64>,
    launched: Cell<Option<Work>>,
}

struct Handle {
    work: Work,
    _alive: Rc<()>,
}

impl Fake {
    fn graph(&self, work: Work) -> Handle {
        Handle { work, _alive: self.graphs.clone() }
    }

    fn answer(&self) -> Result<Answer, Failure> {
        let answer = self.answers.borrow_mut().pop_front().unwrap_or(Answer::Accept);
        if answer == Answer::Fail { Err(Failure) } else { Ok(answer) }
    }
}

impl Driver for &Fake {
    type Graph = Handle;
    type Executable = Handle;
    type Stream = ();
    type Error = Failure;

    fn nodes(&self, Handle { work, .. }: &Handle, describe: bool) -> Result<Vec<Node>, Failure> {
        self.answer()?;
        let node = Node { described: describe && !work.opaque, ..Node::new(NodeKind::Kernel) };
        Ok(vec![Node { fixed: vec![work.cluster], extents: vec![work.grid], arguments: vec![work.address], ..node }])
    }

    fn keep(&self, graph: Handle) -> Result<Handle, Failure> {
        self.answer().map(|_| graph)
    }

    fn instantiate(&self, graph: &Handle) -> Result<Handle, Failure> {
        self.answer().map(|_| Handle { work: graph.work, _alive: self.executables.clone() })
    }

    fn update(&self, executable: &mut Handle, graph: &Handle) -> Result<Option<Refusal>, Failure> {
        assert!(!executable.work.opaque && !graph.work.opaque);
        executable.work.address = u8::MAX;
        if self.answer()? == Answer::Refuse {
            self.refusals.set(self.refusals.get() + 1);
            return Ok(Some(Refusal::Parameters));
        }
        executable.work = Work { cluster: executable.work.cluster, ..graph.work };
        Ok(None)
    }

    fn upload(&self, _: &Handle, (): &()) -> Result<(), Failure> {
        self.answer().map(drop)
    }

    fn launch(&self, executable: &Handle, (): &()) -> Result<(), Failure> {
        self.answer().map(|_| self.launched.set(Some(executable.work)))
    }
}

#[derive(Clone, Debug)]
enum Step {
    Add(Work),
    Remove(Index),
    Prepare(Index),
    Launch(Index),
}

fn work() -> impl Strategy<Value = Work> {
    let fields = (0..2u8, 0..3u8, 0..3u8, prop::bool::weighted(0.1));
    fields.prop_map(|(cluster, grid, address, opaque)| Work { cluster, grid, address, opaque })
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        3 => work().prop_map(Step::Add),
        2 => any::<Index>().prop_map(Step::Remove),
        1 => any::<Index>().prop_map(Step::Prepare),
        5 => any::<Index>().prop_map(Step::Launch),
    ]
}

fn folding() -> impl Strategy<Value = Folding> {
    prop::sample::select(&[Folding::Off, Folding::Exact, Folding::Coarse])
}

fn answers() -> impl Strategy<Value = Vec<Answer>> {
    let answer = prop_oneof![8 => Just(Answer::Accept), 3 => Just(Answer::Refuse), 1 => Just(Answer::Fail)];
    prop::collection::vec(answer, 0..300)
}

fn add(folder: &mut Folder<&Fake>, fake: &Fake, work: Work) -> Result<Member, Failure> {
    folder.add(fake.graph(work), &work.grid.to_string())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_launch_runs_its_own_graph_whatever_the_driver_answers(
        folding in folding(),
        answers in answers(),
        steps in prop::collection::vec(step(), 0..100),
    ) {
        let fake = Fake { answers: RefCell::new(answers.into()), ..Fake::default() };
        let mut folder = Folder::new(&fake, folding);
        let mut members: Vec<(Member, Work)> = Vec::new();
        let mut replays = HashMap::<String, u64>::new();
        for step in steps {
            let before = folder.stats();
            match step {
                Step::Add(work) => members.extend(add(&mut folder, &fake, work).ok().map(|member| (member, work))),
                _ if members.is_empty() => {}
                Step::Remove(which) => folder.remove(&members.swap_remove(which.index(members.len())).0),
                Step::Prepare(which) => drop(folder.prepare(&which.get(&members).0, &())),
                Step::Launch(which) => {
                    let (member, work) = which.get(&members);
                    let launched = folder.launch(member, &()).is_ok();
                    prop_assert_eq!(fake.launched.take(), launched.then_some(*work));
                    *replays.entry(work.grid.to_string()).or_default() += u64::from(launched);
                }
            }
            let stats = folder.stats();
            prop_assert!(stats.probes <= before.probes + 1 && stats.executables <= members.len());
            prop_assert_eq!(stats.executables, Rc::strong_count(&fake.executables) - 1);
            prop_assert_eq!(stats.refusals.values().sum::<u64>(), fake.refusals.get());
            prop_assert_eq!(stats.shapes.iter().map(|shape| shape.updates).sum::<u64>(), stats.updates);
            for shape in stats.shapes {
                prop_assert_eq!(shape.replays, replays.get(&shape.shape).copied().unwrap_or(0));
            }
        }
        // Once the driver is well again, no failure has left a member unable to run.
        fake.answers.take();
        for (member, work) in members {
            prop_assert_eq!(folder.launch(&member, &()), Ok(()));
            prop_assert_eq!(fake.launched.take(), Some(work));
            folder.remove(&member);
        }
        prop_assert_eq!((Rc::strong_count(&fake.graphs), Rc::strong_count(&fake.executables)), (1, 1));
    }

    #[test]
    fn a_willing_driver_gets_one_executable_for_each_key(
        folding in folding(),
        works in prop::collection::vec(work(), 0..40),
    ) {
        let fake = Fake::default();
        let mut folder = Folder::new(&fake, folding);
        for &work in &works {
            add(&mut folder, &fake, work).unwrap();
        }
        let (private, shared): (Vec<Work>, Vec<Work>) =
            works.iter().partition(|work| work.opaque || folding == Folding::Off);
        let programs: HashSet<_> = shared.iter().collect();
        let key = |work: &Work| (work.cluster, (folding == Folding::Exact).then_some(work.grid));
        let keys: HashSet<_> = shared.iter().map(key).collect();
        let stats = folder.stats();
        prop_assert_eq!(stats.executables, private.len() + keys.len());
        prop_assert_eq!(stats.probes as usize, programs.len() - keys.len());
        prop_assert_eq!(stats.identical as usize, shared.len() - programs.len());
        prop_assert_eq!(Rc::strong_count(&fake.graphs) - 1, programs.len());
    }
}

#[test]
fn identical_captures_switch_with_no_update() {
    let fake = Fake::default();
    let mut folder = Folder::new(&fake, Folding::Exact);
    let members = ["8", "16"].map(|shape| folder.add(fake.graph(Work::default()), shape).unwrap());
    for which in [0, 1, 0] {
        folder.launch(&members[which], &()).unwrap();
    }
    let stats = folder.stats();
    assert_eq!((stats.executables, stats.probes, stats.updates), (1, 0, 0));
    assert_eq!(stats.shapes.iter().map(|shape| shape.replays).collect::<Vec<_>>(), [2, 1]);
}

#[test]
fn a_prepared_switch_is_not_made_again() {
    let fake = Fake::default();
    let mut folder = Folder::new(&fake, Folding::Coarse);
    let [first, _second] = [1, 2].map(|grid| add(&mut folder, &fake, Work { grid, ..Work::default() }).unwrap());
    folder.prepare(&first, &()).unwrap();
    assert_eq!(folder.stats().updates, 1);
    folder.launch(&first, &()).unwrap();
    assert_eq!((folder.stats().updates, fake.launched.take().unwrap().grid), (1, 1));
}

#[test]
fn a_refusal_at_replay_costs_one_executable_once() {
    let fake = Fake::default();
    let mut folder = Folder::new(&fake, Folding::Coarse);
    let members = [0, 1].map(|grid| add(&mut folder, &fake, Work { grid, ..Work::default() }).unwrap());
    fake.answers.replace([Answer::Refuse].into());
    for grid in [0, 1, 0, 1, 0] {
        folder.launch(&members[usize::from(grid)], &()).unwrap();
        assert_eq!(fake.launched.take().unwrap().grid, grid);
    }
    let stats = folder.stats();
    // The one update restores the executable that the refusal may have touched.
    assert_eq!((stats.executables, stats.refusals[&Refusal::Parameters], stats.updates), (2, 1, 1));
}
