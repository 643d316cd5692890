//! Which agents get the free slots. It is a pure function of what the catalog says.

use crate::catalog::Ready;
use std::{cmp::Reverse, collections::HashMap};

/// Teams take turns, so that each has slots in proportion to its share. Within one, priority goes before age.
/// `free` is by kind of slot.
pub fn choose(mut ready: Vec<Ready>, mut free: [usize; 2]) -> Vec<Ready> {
    ready.sort_by_key(|it| (Reverse(it.priority), it.since));
    let (mut given, mut chosen) = (HashMap::<String, i64>::new(), Vec::new());
    loop {
        let load =
            |it: &Ready| (it.running + given.get(&it.team).unwrap_or(&0)) as f64 / it.share.max(1) as f64;
        let mut firsts = HashMap::new();
        for (at, it) in ready.iter().enumerate().filter(|(_, it)| free[it.needs_tools as usize] > 0) {
            firsts.entry(&it.team).or_insert((load(it), it.since, at));
        }
        let first = firsts.into_values().min_by(|a, b| a.0.total_cmp(&b.0).then((a.1, a.2).cmp(&(b.1, b.2))));
        let Some((.., at)) = first else { return chosen };
        let next = ready.remove(at);
        free[next.needs_tools as usize] -= 1;
        *given.entry(next.team.clone()).or_default() += 1;
        chosen.push(next);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A name is a team's letter and an age, and with a `t` it needs a slot for tools.
    fn chosen(names: &str, free: [usize; 2], change: impl Fn(&mut Ready)) -> String {
        let ready = names.split(' ').map(|name| {
            let (team, since, needs_tools) =
                (name[..1].into(), name[1..2].parse().unwrap(), name.ends_with('t').into());
            let mut it = Ready { id: name.into(), team, since, needs_tools, share: 1, ..Ready::default() };
            change(&mut it);
            it
        });
        Vec::from_iter(choose(ready.collect(), free).into_iter().map(|it| it.id)).join(" ")
    }

    #[test]
    fn teams_share_the_slots_and_priority_counts_only_within_one() {
        let all = "a1 a2 a3 a4 b5 b6 b7";
        assert_eq!(chosen(all, [4, 0], |_| ()), "a1 b5 a2 b6");
        assert_eq!(chosen(all, [3, 0], |it| it.priority = i64::from(it.id == "b7")), "a1 b7 a2");
        assert_eq!(chosen(all, [3, 0], |it| it.running = if it.team == "a" { 2 } else { 0 }), "b5 b6 a1");
        assert_eq!(chosen(all, [4, 0], |it| it.share = if it.team == "b" { 3 } else { 1 }), "a1 b5 b6 b7");
    }

    #[test]
    fn a_full_pool_holds_up_nobody_in_the_other() {
        assert_eq!(chosen("a1t a2t a3", [1, 0], |_| ()), "a3");
        assert_eq!(chosen("a1 a2t a3t", [0, 1], |_| ()), "a2t");
    }
}
