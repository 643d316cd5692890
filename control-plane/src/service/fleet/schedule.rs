//! Which node takes a sandbox, and who goes first when room is short. There is no I/O here.

use coppice_proto::{
    Code, Fault,
    node::{Description, Load},
    reserved_bytes,
};
use serde::{Deserialize, Serialize};
use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap, HashSet},
};

/// What these are worth, against the fraction of a node's memory that is free.
const NEAR: f64 = 100.0;
const WARM: f64 = 0.5;
const HAS_CHUNKS: f64 = 0.2;
/// For as many starts in flight as the node has CPUs.
const BUSY: f64 = 0.25;
const OUTAGE: f64 = 200.0;
const CLOSED: f64 = 1000.0;

#[derive(Default)]
pub struct Candidate {
    pub id: String,
    pub description: Description,
    pub platform: String,
    pub is_up: bool,
    pub is_draining: bool,
    pub store_outage: Option<String>,
    pub recent: HashSet<String>,
    pub warm: HashSet<String>,
}

/// Sandboxes that start together or not at all. Replicas of other releases read it from the queue.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Need {
    pub team: String,
    pub count: usize,
    pub memory_bytes: u64,
    pub request_bytes: u64,
    pub labels: BTreeMap<String, String>,
    /// That of the snapshot whose RAM they resume.
    pub platform: Option<String>,
    pub template: String,
    pub family: Option<String>,
    /// The node to fill first.
    pub near: Option<String>,
    /// It may go back there, though that node is draining.
    pub may_return: bool,
    pub priority: i32,
    pub since: i64,
}

impl Need {
    pub fn bytes_on(&self, node: &Candidate) -> u64 {
        reserved_bytes(self.memory_bytes, self.request_bytes, node.description.overcommit)
    }

    fn has_labels(&self, node: &Candidate) -> bool {
        self.labels.iter().all(|(name, value)| node.description.labels.get(name) == Some(value))
    }

    fn is_small_for(&self, node: &Candidate) -> bool {
        self.memory_bytes <= node.description.largest_bytes
            && self.bytes_on(node) <= node.description.memory_bytes
    }

    /// Fails if waiting would not help. A platform that no node has is dropped, since a node can say better
    /// why it does not fit.
    pub fn check(&mut self, nodes: &[&Candidate]) -> Result<(), Fault> {
        if nodes.is_empty() {
            return Err(Code::Unavailable.because("no node has joined; `coppice nodes token` starts that"));
        }
        if !nodes.iter().any(|node| self.has_labels(node)) {
            return Err(Code::Unschedulable.because(format!("no node has the labels {:?}", self.labels)));
        }
        if !nodes.iter().any(|node| self.has_labels(node) && self.is_small_for(node)) {
            let most = |node: &&Candidate| {
                let Description { largest_bytes, memory_bytes, overcommit, .. } = node.description;
                largest_bytes.min((memory_bytes as f64 * overcommit) as u64).max(1)
            };
            let most = nodes.iter().filter(|node| self.has_labels(node)).map(most).max().unwrap_or(0);
            return Err(Code::InvalidArgument.because(format!(
                "no node is that large: they run sandboxes of at most {} MiB of memory, and a request must fit whole",
                most >> 20
            )));
        }
        self.platform.take_if(|platform| nodes.iter().all(|node| node.platform != *platform));
        Ok(())
    }

    pub fn check_count(&self, nodes: &[&Candidate]) -> Result<(), Fault> {
        let fitting = nodes.iter().filter(|node| self.has_labels(node) && self.is_small_for(node));
        match fitting.map(|node| node.description.memory_bytes / self.bytes_on(node).max(1)).sum::<u64>() {
            most if most < self.count as u64 => Err(Code::Unschedulable.because(format!(
                "the nodes have room for {most} such sandboxes at once, and the group has {}",
                self.count
            ))),
            _ => Ok(()),
        }
    }

    /// `None` if the node would not do even when empty, or is no better than `rival`.
    fn score(&self, node: &Candidate, load: &Load, rival: f64) -> Option<f64> {
        let is_near = self.near.as_ref() == Some(&node.id);
        let suits = node.is_up
            && (!node.is_draining || (is_near && self.may_return))
            && self.has_labels(node)
            && self.is_small_for(node)
            && self.platform.as_ref().is_none_or(|platform| *platform == node.platform);
        let Description { memory_bytes, cpus, .. } = node.description;
        let free = memory_bytes.saturating_sub(load.reserved_bytes).min(load.available_bytes);
        let score = |has: &dyn Fn(&HashSet<String>, &String) -> bool| {
            let terms = [
                (is_near, NEAR),
                (self.family.is_none() && load.starting == 0 && has(&node.warm, &self.template), WARM),
                (has(&node.recent, &self.template), HAS_CHUNKS),
                (self.family.as_ref().is_some_and(|family| has(&node.recent, family)), HAS_CHUNKS),
                (!is_near, -BUSY * load.starting as f64 / f64::from(cpus.max(1))),
                (node.store_outage.is_some() && !is_near, -OUTAGE),
                (node.is_draining, -CLOSED),
            ];
            free as f64 / memory_bytes as f64 + terms.iter().filter(|it| it.0).map(|it| it.1).sum::<f64>()
        };
        // Searching the sets is most of the cost, and few nodes could win even if they had it all.
        let could_win = suits && score(&|set, _| !set.is_empty()) > rival;
        could_win.then(|| score(&|set, id| set.contains(id))).filter(|score| *score > rival)
    }

    fn best(&self, nodes: &[&Candidate], loads: &[Load], fits: impl Fn(usize) -> bool) -> Option<usize> {
        let (mut best, mut rival) = (None, f64::NEG_INFINITY);
        for at in (0..nodes.len()).rev().filter(|at| fits(*at)) {
            if let Some(score) = self.score(nodes[at], &loads[at], rival) {
                (best, rival) = (Some(at), score);
            }
        }
        best
    }

    /// The node of each sandbox, which is then counted in `loads`. A node with nothing available takes none.
    pub fn place(&self, nodes: &[&Candidate], loads: &mut [Load]) -> Option<Vec<usize>> {
        let mut taken: Vec<(usize, Load)> = Vec::new();
        for _ in 0..self.count {
            let fits = |at: usize| {
                loads[at].available_bytes > 0
                    && loads[at].reserved_bytes + self.bytes_on(nodes[at])
                        <= nodes[at].description.memory_bytes
            };
            let Some(at) = self.best(nodes, loads, fits) else {
                taken.into_iter().rev().for_each(|(at, before)| loads[at] = before);
                return None;
            };
            taken.push((at, loads[at]));
            loads[at].reserved_bytes += self.bytes_on(nodes[at]);
            loads[at].starting += 1;
        }
        Some(taken.into_iter().map(|it| it.0).collect())
    }
}

/// The memory that a team's sandboxes have, with those that wait, and the team's weight.
#[derive(Clone, Copy)]
pub struct Standing {
    pub memory_bytes: u64,
    pub share: u64,
}

/// The nodes for each need that gets them now. The team that is running least for its share goes next, and
/// within a team the highest priority, then the oldest. A team's first that does not fit keeps its best node from those
/// behind it, or a stream of small ones would starve it.
pub fn serve(
    needs: &[Need],
    teams: &HashMap<String, Standing>,
    nodes: &[&Candidate],
    loads: &mut [Load],
) -> Vec<(usize, Vec<usize>)> {
    let mut lines = BTreeMap::<&str, (Standing, Vec<usize>)>::new();
    for (index, need) in needs.iter().enumerate() {
        let standing = teams.get(&need.team).copied().unwrap_or(Standing { memory_bytes: 0, share: 1 });
        let (standing, line) = lines.entry(&need.team).or_insert((standing, Vec::new()));
        standing.memory_bytes = standing.memory_bytes.saturating_sub(need.memory_bytes * need.count as u64);
        line.push(index);
    }
    for (_, line) in lines.values_mut() {
        line.sort_by_key(|index| (needs[*index].priority, Reverse(needs[*index].since)));
    }
    let (mut served, mut reserving) = (Vec::new(), HashSet::new());
    while let Some((standing, line)) = lines
        .values_mut()
        .filter(|(_, line)| !line.is_empty())
        .min_by_key(|(it, line)| (it.memory_bytes / it.share, line.last().map(|index| needs[*index].since)))
        && let Some(index) = line.pop()
    {
        let need = &needs[index];
        if let Some(seats) = need.place(nodes, loads) {
            standing.memory_bytes += need.memory_bytes * need.count as u64;
            served.push((index, seats));
        } else if reserving.insert(&need.team)
            && let Some(at) = need.best(nodes, loads, |at| loads[at].available_bytes > 0)
        {
            loads[at].available_bytes = 0;
        }
    }
    served
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{
        collection::vec,
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    fn node(id: &str, memory_bytes: u64) -> Candidate {
        let description =
            Description { memory_bytes, largest_bytes: 100, overcommit: 2.0, cpus: 8, ..Default::default() };
        Candidate { id: id.into(), description, is_up: true, ..Default::default() }
    }

    fn need(team: &str, memory_bytes: u64, count: usize) -> Need {
        Need { team: team.into(), memory_bytes, count, template: "base".into(), ..Default::default() }
    }

    fn empty(count: usize) -> Vec<Load> {
        vec![Load { available_bytes: 1000, ..Default::default() }; count]
    }

    /// The node of each sandbox, as letters.
    fn placed(nodes: &[Candidate], need: Need) -> Option<String> {
        let seats = need.place(&Vec::from_iter(nodes), &mut empty(nodes.len()))?;
        Some(seats.into_iter().map(|at| &*nodes[at].id).collect())
    }

    #[test]
    fn creates_spread_and_forks_fill_their_parents_node_before_they_spill() {
        let nodes = [node("a", 30), node("b", 30)];
        assert_eq!(placed(&nodes, need("t", 20, 4)).unwrap(), "baba");
        assert_eq!(placed(&nodes, Need { near: Some("a".into()), ..need("t", 20, 5) }).unwrap(), "aaabb");
        assert_eq!(placed(&nodes, need("t", 20, 7)), None);
        assert_eq!(placed(&nodes, Need { request_bytes: 20, ..need("t", 20, 3) }), None);
    }

    #[test]
    fn chunks_labels_platforms_and_drains_decide_between_equal_nodes() {
        let with = |change: fn(&mut Candidate), need| {
            let mut nodes = [node("a", 100), node("b", 100)];
            change(&mut nodes[0]);
            placed(&nodes, need).unwrap()
        };
        let (one, labels) = (need("t", 20, 1), [("gpu".into(), "yes".into())].into());
        assert_eq!(with(|a| _ = a.recent.insert("base".into()), need("t", 20, 3)), "aab");
        assert_eq!(
            with(
                |a| _ = a.description.labels.insert("gpu".into(), "yes".into()),
                Need { labels, ..one.clone() }
            ),
            "a"
        );
        assert_eq!(
            with(|a| a.platform = "old".into(), Need { platform: Some("old".into()), ..one.clone() }),
            "a"
        );
        assert_eq!(
            with(|a| a.is_draining = true, Need { near: Some("a".into()), may_return: true, ..one }),
            "b"
        );
    }

    #[test]
    fn teams_are_served_by_share_and_their_sandboxes_by_priority() {
        let mut needs = vec![need("heavy", 20, 1); 6];
        needs.extend((0..6).map(|priority| Need { priority, ..need("light", 20, 1) }));
        let teams = [("heavy", 2), ("light", 1)]
            .map(|(team, share)| (team.into(), Standing { memory_bytes: 120, share }));
        let served = serve(&needs, &teams.into(), &[&node("a", 60)], &mut empty(1));
        let light: Vec<_> = served.iter().map(|it| it.0).filter(|index| *index >= 6).collect();
        assert_eq!((served.len(), light), (6, vec![11, 10]));
    }

    #[test]
    fn small_sandboxes_do_not_starve_a_large_one() {
        let needs = [need("t", 100, 1), Need { since: 1, ..need("t", 2, 1) }];
        let mut loads = [Load { reserved_bytes: 20, available_bytes: 1000, ..Default::default() }];
        assert_eq!(serve(&needs, &HashMap::new(), &[&node("a", 60)], &mut loads), []);
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn no_node_gets_more_than_its_memory_or_its_overcommit(
            sizes in vec(1..200u64, 1..6),
            asked in vec((1..50u64, 0..50u64, 1..5usize), 0..30),
        ) {
            let nodes: Vec<_> = sizes.iter().map(|size| node("n", *size)).collect();
            let to_need = |&(half, request, count): &(u64, u64, usize)| Need { request_bytes: request.min(2 * half), ..need("t", 2 * half, count) };
            let (needs, mut sums) = (Vec::from_iter(asked.iter().map(to_need)), vec![(0, 0); nodes.len()]);
            for (index, seats) in serve(&needs, &HashMap::new(), &Vec::from_iter(&nodes), &mut empty(nodes.len())) {
                prop_assert_eq!(seats.len(), needs[index].count);
                for at in seats {
                    sums[at] = (sums[at].0 + needs[index].request_bytes, sums[at].1 + needs[index].memory_bytes);
                    prop_assert!(sums[at].0 <= sizes[at] && sums[at].1 <= 2 * sizes[at]);
                }
            }
        }
    }
}
