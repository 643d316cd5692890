//! The catalog's own rules, each on SQLite and on PostgreSQL.

use super::{copy::COPIED, *};
use crate::{SECOND, now};
use coppice_proto::{
    api::Quota,
    node::{Activity, SnapshotKey, State, Status},
};
use coppice_tests::{Postgres, RUNTIME};
use futures_util::future::join_all;

/// One team and one node, `a`.
struct Rig {
    catalog: Catalog,
    team: String,
    location: Database,
    _folder: tempfile::TempDir,
}

fn both(folder: &tempfile::TempDir) -> [Database; 2] {
    let url = Postgres::shared().new_database();
    [Database::File(folder.path().join("catalog.db")), Database::Postgres { url, connections: None }]
}

fn on_both(check: impl AsyncFn(&Rig)) {
    for index in 0..2 {
        let folder = tempfile::tempdir().unwrap();
        let location = both(&folder)[index].clone();
        RUNTIME.block_on(async {
            let catalog = Catalog::open(&location).await.unwrap();
            println!("PostgreSQL: {}", catalog.is_postgres);
            catalog.beat("").await.unwrap();
            catalog.insert_local_node("a").await.unwrap();
            let team = catalog.insert_team("t").await.unwrap();
            check(&Rig { catalog, team, location, _folder: folder }).await;
        });
    }
}

fn status(id: &str, revision: u64, state: State) -> Status {
    Status { id: id.into(), revision, state: state.into(), generation: 1, epoch: 1, ..Status::default() }
}

impl Rig {
    fn sandbox(&self, id: &str) -> NewSandbox {
        let [family, template, template_id, default_user, workdir, grant_json, on_expiry, traffic, placement] =
            Default::default();
        let (env, volumes) = ("{}".into(), "[]".into());
        let lineage = Lineage {
            history: String::new(),
            family,
            template,
            template_id,
            default_user,
            workdir,
            cpus: 2,
            memory_bytes: 100,
            disk_bytes: 1,
            env,
            volumes,
        };
        let (id, team, labels, ttl) = (id.into(), self.team.clone(), "{}".into(), 3600 * SECOND);
        NewSandbox {
            parent: None,
            branch: None,
            branched_from: None,
            options: String::new(),
            step_state: None,
            id,
            team,
            name: None,
            lineage,
            copied_slots: 0,
            labels,
            grant_json,
            ttl,
            on_expiry,
            traffic,
            paused_ttl: None,
            placement,
            leased: 0,
        }
    }

    async fn create(&self, new: NewSandbox) -> Result<()> {
        self.catalog.insert_sandboxes(&[(&new, "a")], &SnapshotKey::default()).await?;
        self.catalog.commit_sandboxes(&[status(&new.id, 1, State::Running)]).await.map(drop)
    }

    async fn row(&self, id: &str) -> SandboxRow {
        self.catalog.sandbox_of_any_team(id).await.unwrap().unwrap()
    }

    async fn used(&self) -> [i64; 3] {
        let team = self.catalog.find_team("t").await.unwrap().unwrap();
        [team.used_sandboxes, team.used_cpus, team.used_memory_bytes]
    }

    async fn events(&self) -> Vec<String> {
        let events = self.catalog.events_after(&self.team, 0, 1000).await.unwrap();
        assert!(events.iter().zip(1..).all(|(event, position)| event.position == position));
        events.into_iter().map(|event| event.kind).collect()
    }

    async fn other_replica(&self) -> Catalog {
        let other = Catalog::open(&self.location).await.unwrap();
        other.beat("").await.map(|()| other).unwrap()
    }
}

#[test]
fn a_parked_sandbox_holds_no_cpus_or_memory_of_its_quota() {
    on_both(async |rig| {
        let set = async |revision, state, activity: Activity| {
            rig.catalog
                .mirror_status(&Status { activity: activity.into(), ..status("s", revision, state) })
                .await
                .unwrap();
            rig.used().await
        };
        rig.create(rig.sandbox("s")).await.unwrap();
        assert_eq!(set(2, State::Running, Activity::Parked).await, [1, 0, 0]);
        assert_eq!(set(3, State::Running, Activity::Waiting).await, [1, 2, 100]);
        set(4, State::Running, Activity::Parked).await;
        assert_eq!(set(5, State::Lost, Activity::Parked).await, [0, 0, 0]);
        assert_eq!(set(6, State::Running, Activity::Parked).await, [1, 0, 0]);
        rig.catalog.delete_sandbox("s").await.unwrap();
        assert_eq!(rig.used().await, [0, 0, 0]);
    });
}

#[test]
fn tasks_are_claimed_in_order_and_pass_to_another_replica() {
    on_both(async |rig| {
        let (catalog, other) = (&rig.catalog, rig.other_replica().await);
        for (id, priority, after) in
            [("low", 0, None), ("high", 1, None), ("then", 9, Some("high")), ("never", 9, Some("low"))]
        {
            let task = TaskRow {
                id: id.into(),
                team: rig.team.clone(),
                priority,
                deadline: i64::MAX,
                size: 2,
                ..TaskRow::default()
            };
            catalog.insert_task(&task, &Vec::from_iter(after.map(String::from)), 10).await.unwrap();
        }
        assert_eq!(other.claim_tasks().await.unwrap(), ["high"]);
        assert!(catalog.claim_tasks().await.unwrap().is_empty());
        let sandboxes = [(0, "a".into()), (1, "b".into())];
        assert!(!catalog.assign_rollouts("high", &sandboxes, true).await.unwrap());
        other.leave().await.unwrap();
        assert_eq!(catalog.claim_tasks().await.unwrap(), ["high"]);
        assert!(catalog.assign_rollouts("high", &sandboxes, true).await.unwrap());
        for number in [1, 1, 0] {
            catalog.end_rollout("high", number, "", [true, false]).await.unwrap();
        }
        let order = catalog.rollouts("high", Some(1), 9).await.unwrap();
        assert_eq!(Vec::from_iter(order.iter().map(|it| it.number)), [1, 0]);
        assert_eq!(catalog.spent_sandboxes().await.unwrap().len(), 2);

        catalog.end_task("low", "cancelled", None).await.unwrap();
        let cancelled = catalog.rollouts("low", Some(1), 9).await.unwrap();
        assert_eq!(Vec::from_iter(cancelled.iter().map(|it| it.position)), [Some(1), Some(2)]);
        assert_eq!(
            catalog.hopeless_tasks().await.unwrap(),
            [("never".into(), "skipped".into(), Some("low".into()))]
        );
        assert_eq!(catalog.claim_tasks().await.unwrap(), ["then"]);
    });
}

#[test]
fn a_step_moves_only_the_sandbox_that_it_began_in_and_is_recorded_once() {
    on_both(async |rig| {
        let catalog = &rig.catalog;
        rig.create(NewSandbox { step_state: Some("a".into()), ..rig.sandbox("s") }).await.unwrap();
        assert!(catalog.advance_step("s", "a", "b", true).await.unwrap());
        assert!(!catalog.advance_step("s", "a", "c", true).await.unwrap());
        assert_eq!(rig.row("s").await.step_due.as_deref(), Some("b"));
        for (digest, snapshot) in [("kept", None), ("orphan", Some("gone".into()))] {
            catalog
                .cache_step(&rig.team, digest, &CachedStep { snapshot, ..CachedStep::default() }, i64::MAX)
                .await
                .unwrap();
            assert_eq!(catalog.cached_step(&rig.team, digest).await.unwrap().is_some(), digest == "kept");
        }

        catalog.insert_recording(&rig.row("s").await, "first").await.unwrap();
        for (name, time) in [("late", 2), ("late", 0), ("early", 1), ("over", 3)] {
            catalog.record_step("s", name, time, name, 2).await.unwrap();
        }
        assert_eq!(catalog.recorded_steps("s").await.unwrap(), ["early", "late"]);
    });
}

#[test]
fn racing_creates_and_resumes_stop_at_the_quota() {
    on_both(async |rig| {
        let catalog = &rig.catalog;
        catalog.set_quota(&rig.team, &Quota { cpus: Some(21), ..Quota::default() }).await.unwrap();
        let made = join_all((0..100).map(|id| rig.create(rig.sandbox(&id.to_string())))).await;
        assert!(
            made.iter().filter_map(|it| it.as_ref().err()).all(|fault| fault.code == Code::QuotaExceeded)
        );
        assert_eq!((made.iter().flatten().count(), rig.used().await), (10, [10, 20, 1000]));
        assert_eq!(rig.events().await, ["created"; 10]);

        let first = &made.iter().position(Result::is_ok).unwrap().to_string();
        catalog.mirror_status(&status(first, 2, State::Paused)).await.unwrap();
        rig.create(rig.sandbox("late")).await.unwrap();
        assert_eq!(
            catalog.claim_start(&rig.row(first).await, "a").await.unwrap_err().code,
            Code::QuotaExceeded
        );
        catalog.delete_sandbox("late").await.unwrap();
        assert!(catalog.claim_start(&rig.row(first).await, "a").await.unwrap());
        assert_eq!(rig.used().await, [10, 20, 1000]);
    });
}

#[test]
fn a_lost_sandbox_is_claimed_only_past_its_fence_and_its_old_node_is_then_not_heard() {
    on_both(async |rig| {
        let catalog = &rig.catalog;
        rig.create(NewSandbox { leased: 1, ..rig.sandbox("leased") }).await.unwrap();
        rig.create(rig.sandbox("plain")).await.unwrap();
        for terms in [[3600 * SECOND; 2], [-SECOND; 2]] {
            catalog.node_reported("a", Some(""), "", terms).await.unwrap();
            assert_eq!(catalog.lose_silent_nodes().await.unwrap(), 0);
        }
        catalog.run(query("UPDATE nodes SET dead_at = 1")).await.unwrap();
        assert_eq!(catalog.lose_silent_nodes().await.unwrap(), 2);
        assert_eq!(catalog.sandboxes_in_doubt().await.unwrap(), [("leased".into(), 1)]);
        assert_eq!(catalog.node_reported("a", None, "", [0; 2]).await.unwrap().unwrap().report_all, 1);

        assert!(!catalog.claim_start(&rig.row("plain").await, "b").await.unwrap());
        let lost = rig.row("leased").await;
        assert!(
            catalog.claim_start(&lost, "b").await.unwrap() && !catalog.claim_start(&lost, "c").await.unwrap()
        );
        assert!(!catalog.mirror_status(&status("leased", 9, State::Running)).await.unwrap());
        assert!(catalog.holder_on("a", "leased").await.unwrap().is_none());
        assert!(catalog.holder_on("b", "leased").await.unwrap().is_some());

        assert!(catalog.mirror_status(&status("plain", 1, State::Running)).await.unwrap());
        assert_eq!(rig.events().await, ["created", "created", "lost", "lost", "recovered"]);
        assert_eq!(rig.used().await, [2, 4, 200]);
    });
}

#[test]
fn what_a_replica_holds_is_let_go_when_it_is_taken_for_dead() {
    on_both(async |rig| {
        let (catalog, other) = (&rig.catalog, rig.other_replica().await);
        assert!(other.try_lock("x").await.unwrap() && other.claim_call("t", "key", "").await.unwrap());
        other.insert_sandboxes(&[(&rig.sandbox("half"), "a")], &SnapshotKey::default()).await.unwrap();
        assert!(
            other.insert_waiter("w", "t", "", 1).await.unwrap()
                && !other.insert_waiter("v", "t", "", 1).await.unwrap()
        );
        for (silent_for, is_dead) in [(3600 * SECOND, false), (-SECOND, true)] {
            catalog.remove_replicas(Some(silent_for)).await.unwrap();
            catalog.forget_unfinished_calls().await.unwrap();
            let freed = [
                catalog.try_lock("x").await.unwrap(),
                catalog.claim_call("t", "key", "").await.unwrap(),
                catalog.waiters().await.unwrap().is_empty(),
                catalog.sandboxes_in_doubt().await.unwrap() == [("half".into(), 0)],
            ];
            assert_eq!(freed, [is_dead; 4]);
        }
    });
}

#[test]
fn a_token_joins_one_node_and_a_rate_is_shared_by_replicas() {
    on_both(async |rig| {
        let (catalog, other) = (&rig.catalog, rig.other_replica().await);
        catalog.insert_join_token("token", now() + 3600 * SECOND).await.unwrap();
        assert_eq!(catalog.join("token", "key", "n0", "a").await.unwrap_err().code, Code::NameTaken);
        for (key, id, joined) in [("key", "n1", Some("n1")), ("key", "n2", Some("n1")), ("other", "n3", None)]
        {
            assert_eq!(other.join("token", key, id, "b").await.unwrap().as_deref(), joined);
        }
        assert!(catalog.spend_rate(&rig.team, 3600 * SECOND).await.unwrap());
        assert!(!other.spend_rate(&rig.team, 1).await.unwrap());
    });
}

#[test]
fn usage_is_cut_to_the_span_that_is_asked_for() {
    on_both(async |rig| {
        rig.create(rig.sandbox("s")).await.unwrap();
        rig.catalog.run(query("UPDATE sandboxes SET running_since = 1000000")).await.unwrap();
        for _running_then_deleted in 0..2 {
            let mut sums = Vec::new();
            rig.catalog
                .sum_runs(&rig.team, [0, 3 * SECOND], true, |run| sums.push((run.sandbox, run.milliseconds)))
                .await
                .unwrap();
            assert_eq!(sums, [("s".into(), 2000)]);
            rig.catalog.delete_sandbox("s").await.unwrap();
        }
    });
}

#[test]
fn a_copy_to_either_database_keeps_the_paused_and_loses_the_running() {
    on_both(async |rig| {
        for id in ["paused", "running"] {
            rig.create(NewSandbox { name: Some(format!("it's {id}")), ..rig.sandbox(id) }).await.unwrap();
        }
        rig.catalog.mirror_status(&status("paused", 2, State::Paused)).await.unwrap();
        rig.catalog.set_quota(&rig.team, &Quota { sandboxes: Some(1), ..Quota::default() }).await.unwrap();
        let folder = tempfile::tempdir().unwrap();
        for location in both(&folder) {
            let (catalog, _folder) = (Catalog::open(&location).await.unwrap(), tempfile::tempdir().unwrap());
            rig.catalog.copy_to(&catalog).await.unwrap();
            assert_eq!(rig.catalog.copy_to(&catalog).await.unwrap_err().code, Code::InvalidArgument);
            let copy = Rig { catalog, team: rig.team.clone(), location, _folder };
            assert_eq!(copy.row("paused").await.spec.name.unwrap(), "it's paused");
            assert_eq!(copy.events().await, ["created", "created", "paused", "lost"]);
            copy.create(copy.sandbox("new")).await.unwrap();
            assert_eq!(copy.used().await, [1, 2, 100]);
        }
    });
}

#[test]
fn a_copy_leaves_out_only_the_tables_about_running_processes() {
    let tables = sqlx::migrate!()
        .iter()
        .flat_map(|it| it.sql.as_str().split("CREATE TABLE ").skip(1))
        .map(|it| it.split(' ').next().unwrap().to_owned())
        .collect::<Vec<_>>();
    let left: Vec<_> = tables.into_iter().filter(|table| !COPIED.contains(&&**table)).collect();
    assert_eq!(
        left.join(" "),
        "settings rates replicas locks waiters nodes join_tokens errands stock uploads tool_rates spools idempotent_calls"
    );
}
