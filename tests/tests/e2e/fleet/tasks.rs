//! Groups of rollouts, on nodes whose agents keep being killed.

use super::{small, take_turn};
use crate::{farm::results, numbers, text};
use coppice_tests::{Dice, sha256, until};
use rustix::process::Signal;
use serde_json::json;
use std::{thread::sleep, time::Duration};

#[test]
fn every_group_ends_with_the_right_results_while_node_agents_are_killed() {
    let (cluster, groups) =
        (take_turn(), std::env::var("COPPICE_TEST_GROUPS").map_or(4, |it| it.parse().unwrap()));
    let (team, mut dice) = (cluster.team("farm"), Dice::new(9));
    let submit = |group: usize| {
        let script = format!(
            "n=$((8 * {group} + COPPICE_ROLLOUT + 1)); echo once >> ran; sleep 1; seq $n | tee out | sha256sum; cat ran"
        );
        let request = json!({ "sandbox": small(json!({})), "argv": ["sh", "-ec", script], "count": 8, "collect": ["out"] });
        text(&team.insist("POST /tasks", request).ok()["id"])
    };
    let (tasks, mut kills) = (Vec::from_iter((0..groups).map(submit)), 0);
    while team.list("tasks").iter().any(|it| it["ended_at"].is_null()) {
        sleep(Duration::from_millis(2000 + dice.below(6000) as u64));
        let node = &cluster.nodes[dice.below(3)];
        kills += 1;
        // Now and then its VMs go too.
        if kills % 4 == 0 {
            node.lose()
        } else {
            assert!(!node.stop(Signal::KILL))
        }
        node.start();
        assert!(kills < 30 + 5 * groups, "{:#?}", team.list("tasks"));
    }
    let mut attempts = 0;
    for (group, task) in tasks.iter().enumerate() {
        let rollouts = results(&team, task);
        assert_eq!(rollouts.len(), 8);
        for (index, rollout) in rollouts.iter().enumerate() {
            let out = numbers(8 * group + index + 1);
            assert_eq!(
                rollout["result"]["stdout"],
                format!("{}  -\nonce\n", sha256(out.as_bytes())),
                "{rollout}"
            );
            assert_eq!(
                team.via[1].send(&format!("GET /tasks/{task}/files?index={index}&path=out"), &[], "").body,
                out
            );
            attempts += rollout["attempts"].as_u64().unwrap();
        }
    }
    println!("{} rollouts took {attempts} attempts under {kills} kills", 8 * groups);
    until("every VM to go", || {
        team.list("sandboxes").is_empty() && cluster.nodes.iter().all(|node| node.vms().is_empty())
    });
}
