//! Rows of sandboxes.

use super::{Catalog, Page, Slot, Statement, database, naming, volumes};
use crate::{Result, now};
use coppice_proto::node::{Activity, Mount, Shape, SnapshotKey, Spec, State, Status};
use sqlx::{FromRow, query, query_as, query_scalar};

/// What a snapshot takes from its sandbox and hands to the sandboxes made from it.
#[derive(Clone, FromRow)]
pub struct Lineage {
    pub family: String,
    pub template: String,
    pub template_id: String,
    pub default_user: String,
    pub workdir: String,
    pub cpus: i64,
    pub memory_bytes: i64,
    pub disk_bytes: i64,
    pub env: String,
    pub volumes: String,
    /// Separated by spaces.
    pub history: String,
}

impl Lineage {
    pub fn slots(&self) -> Vec<Slot> {
        serde_json::from_str(&self.volumes).unwrap_or_default()
    }

    /// Its part of what a node is told.
    pub fn spec(&self, copied_slots: usize) -> Spec {
        let mount = |(index, Slot { id, bytes, path, read_only, .. })| Mount {
            volume: id,
            bytes,
            path,
            read_only,
            write_back: !read_only && index >= copied_slots,
        };
        Spec {
            shape: Some(self.shape()),
            env: serde_json::from_str(&self.env).unwrap_or_default(),
            user: self.default_user.clone(),
            workdir: self.workdir.clone(),
            kin: vec![self.template_id.clone(), self.family.clone()],
            volumes: self.slots().into_iter().enumerate().map(mount).collect(),
            ..Spec::default()
        }
    }

    pub fn shape(&self) -> Shape {
        Shape {
            cpus: self.cpus as u32,
            memory_bytes: self.memory_bytes as u64,
            disk_bytes: self.disk_bytes as u64,
        }
    }
}

/// What is chosen when a sandbox is made.
#[derive(Clone, FromRow)]
pub struct NewSandbox {
    pub id: String,
    pub team: String,
    pub name: Option<String>,
    #[sqlx(flatten)]
    pub lineage: Lineage,
    pub copied_slots: i64,
    pub labels: String,
    pub grant_json: String,
    pub ttl: i64,
    pub on_expiry: String,
    pub traffic: String,
    pub paused_ttl: Option<i64>,
    pub placement: String,
    pub leased: i64,
    pub parent: Option<String>,
    pub branch: Option<String>,
    pub branched_from: Option<String>,
    pub options: String,
    pub step_state: Option<String>,
}

#[derive(Clone, FromRow)]
pub struct SandboxRow {
    #[sqlx(flatten)]
    pub spec: NewSandbox,
    pub created_at: i64,
    pub expires_at: Option<i64>,
    pub paused_at: Option<i64>,
    pub deletes_at: Option<i64>,
    pub committed: i64,
    pub grant_revision: i64,
    pub awaited: String,
    pub node: String,
    pub epoch: i64,
    pub holds: i64,
    pub moving: i64,
    pub fenced_at: Option<i64>,
    pub booted: Option<String>,
    pub turns: i64,
    pub step_due: Option<String>,
    pub waiting: i64,
    pub parked: i64,
    /// Separated by spaces.
    pub public_ports: Option<String>,
    pub revision: i64,
    pub state: String,
    pub generation: i64,
    pub head_scope: String,
    pub head: String,
    pub error_code: Option<String>,
    pub error_message: Option<String>,
    /// The head, or its nearest ancestor that users can see.
    pub snapshot: Option<String>,
}

macro_rules! columns {
    () => {
        "*, (SELECT CASE WHEN state IN ('captured', 'durable') THEN id ELSE parent END \
         FROM snapshots WHERE snapshots.id = sandboxes.head) AS snapshot, (SELECT string_agg(CAST(port AS TEXT), ' ') \
         FROM public_ports WHERE sandbox = sandboxes.id) AS public_ports"
    };
}

macro_rules! select {
    ($rest:literal) => {
        concat!("SELECT ", columns!(), " FROM sandboxes ", $rest)
    };
}

/// The TTL starts at ready and stops while paused. One that ran out starts afresh at the next run.
macro_rules! mirror {
    ($($rest:expr),*) => {
        concat!(
            "UPDATE sandboxes SET revision = $2, state = $3, generation = $4, head_scope = $5, head = $6, \
             error_code = $7, error_message = $8, paused_at = CASE WHEN $3 = 'paused' THEN COALESCE(paused_at, $9) END, \
             deletes_at = CASE WHEN $3 = 'paused' THEN COALESCE(deletes_at, $9 + paused_ttl) END, \
             ttl_left = CASE WHEN expires_at > $9 THEN expires_at - $9 WHEN expires_at <= $9 THEN ttl ELSE ttl_left END, \
             expires_at = CASE WHEN $3 IN ('starting', 'paused') THEN NULL \
             WHEN expires_at <= $9 AND state IN ('lost', 'failed') THEN $9 + ttl \
             ELSE COALESCE(expires_at, $9 + ttl_left) END, \
             booted = CASE WHEN $6 LIKE 'boot%' THEN $5 || '/' || $6 ELSE booted END, \
             waiting = $11, parked = $12, running_since = CASE WHEN $3 = 'running' AND $12 = 0 THEN COALESCE(running_since, $9) END, \
             holds = CASE WHEN $3 IN ('starting', 'running') THEN 1 ELSE 0 END, fenced_at = NULL, \
             moving = CASE WHEN $3 = state THEN moving WHEN $3 = 'lost' THEN leased WHEN $3 = 'paused' THEN moving ELSE 0 END",
            $($rest),*
        )
    };
}

fn state_name(state: State) -> String {
    state.as_str_name().trim_start_matches("STATE_").to_ascii_lowercase()
}

impl SandboxRow {
    pub fn public_ports(&self) -> Vec<u32> {
        let mut ports: Vec<_> =
            self.public_ports.iter().flat_map(|it| it.split(' ')).flat_map(str::parse).collect();
        ports.sort();
        ports
    }

    pub fn is(&self, state: State) -> bool {
        self.state == state_name(state)
    }
}

impl Catalog {
    /// Each comes with its node, which is empty while it waits for room.
    pub async fn insert_sandboxes(
        &self,
        sandboxes: &[(&NewSandbox, &str)],
        from: &SnapshotKey,
    ) -> Result<()> {
        let _turn = self.burst_turn().await;
        let clash = |new: &NewSandbox, error| naming("sandbox", new.name.as_deref())(error);
        if let [(new, node)] = sandboxes
            && new.lineage.slots().is_empty()
        {
            return self
                .insert(new, node, from, now())
                .execute(&self.unsynced)
                .await
                .map(drop)
                .map_err(|it| clash(new, it));
        }
        let mut transaction = self.unsynced.begin().await.map_err(database)?;
        for (created_at, (new, node)) in (now()..).zip(sandboxes) {
            self.insert(new, node, from, created_at)
                .execute(&mut *transaction)
                .await
                .map_err(|it| clash(new, it))?;
            volumes::mount_all(&mut transaction, new).await?;
        }
        transaction.commit().await.map_err(database)
    }

    fn insert(&self, new: &NewSandbox, node: &str, from: &SnapshotKey, created_at: i64) -> Statement {
        query(
            "INSERT INTO sandboxes (id, team, name, created_at, family, template, default_user, cpus, memory_bytes, \
             disk_bytes, env, labels, grant_json, ttl, ttl_left, on_expiry, volumes, copied_slots, head_scope, head, \
             template_id, workdir, traffic, paused_ttl, placement, leased, node, replica, \
             history, parent, branch, branched_from, options, step_state) \
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $14, $15, $16, $17, $18, $19, $20, $21, $22, \
             $23, $24, $25, $26, $27, $28, $29, $30, $31, $32, $33)",
        )
        .bind(&new.id)
        .bind(&new.team)
        .bind(&new.name)
        .bind(created_at)
        .bind(&new.lineage.family)
        .bind(&new.lineage.template)
        .bind(&new.lineage.default_user)
        .bind(new.lineage.cpus)
        .bind(new.lineage.memory_bytes)
        .bind(new.lineage.disk_bytes)
        .bind(&new.lineage.env)
        .bind(&new.labels)
        .bind(&new.grant_json)
        .bind(new.ttl)
        .bind(&new.on_expiry)
        .bind(&new.lineage.volumes)
        .bind(new.copied_slots)
        .bind(&from.scope)
        .bind(&from.id)
        .bind(&new.lineage.template_id)
        .bind(&new.lineage.workdir)
        .bind(&new.traffic)
        .bind(new.paused_ttl)
        .bind(&new.placement)
        .bind(new.leased)
        .bind(node)
        .bind(&self.replica)
        .bind(&new.lineage.history)
        .bind(&new.parent)
        .bind(&new.branch)
        .bind(&new.branched_from).bind(&new.options).bind(&new.step_state)
    }

    /// Commits all of the sandboxes, or none if one has been deleted.
    pub async fn commit_sandboxes(&self, statuses: &[Status]) -> Result<Option<Vec<SandboxRow>>> {
        let _turn = self.burst_turn().await;
        if let [status] = statuses {
            let mut connection = self.pool.acquire().await.map_err(database)?;
            return Ok(commit(&mut connection, status).await.map_err(database)?.map(|row| vec![row]));
        }
        let (mut transaction, mut rows) = (self.pool.begin().await.map_err(database)?, Vec::new());
        for status in statuses {
            let Some(row) = commit(&mut transaction, status).await.map_err(database)? else {
                return Ok(None);
            };
            rows.push(row);
        }
        transaction.commit().await.map_err(database).map(|()| Some(rows))
    }

    /// Takes a node's word, unless a later one is in or the sandbox has moved on. Returns whether it did.
    pub async fn mirror_status(&self, status: &Status) -> Result<bool> {
        let sql = mirror!(
            " WHERE id = $1 AND epoch = $10 AND (revision < $2 OR (revision = $2 AND fenced_at IS NOT NULL))"
        );
        Ok(self.run(mirroring(sql, status)).await? == 1)
    }

    pub async fn find_sandbox(&self, team: &str, id_or_name: &str) -> Result<Option<SandboxRow>> {
        let find = query_as(select!("WHERE (id = $2 AND team = $1) OR (team = $1 AND name = $2)"))
            .bind(team)
            .bind(id_or_name);
        find.fetch_optional(&self.pool).await.map_err(database)
    }

    pub async fn sandbox_of_any_team(&self, id: &str) -> Result<Option<SandboxRow>> {
        query_as(select!("WHERE id = $1")).bind(id).fetch_optional(&self.pool).await.map_err(database)
    }

    pub async fn list_sandboxes(
        &self,
        team: &str,
        page: &Page,
        newest_first: bool,
    ) -> Result<Vec<SandboxRow>> {
        let list = query_as(if newest_first {
            select!(
                "WHERE team = $1 AND (created_at, id) < ($2, $3) ORDER BY created_at DESC, id DESC LIMIT $4"
            )
        } else {
            select!("WHERE team = $1 AND (created_at, id) > ($2, $3) ORDER BY created_at, id LIMIT $4")
        });
        self.page_of(list, team, page).await
    }

    pub async fn sandboxes_of_family(&self, family: &str) -> Result<Vec<SandboxRow>> {
        query_as(select!("WHERE family = $1 ORDER BY created_at, id"))
            .bind(family)
            .fetch_all(&self.pool)
            .await
            .map_err(database)
    }

    pub async fn running_sandboxes(&self) -> Result<Vec<SandboxRow>> {
        query_as(select!("WHERE state = 'running'")).fetch_all(&self.pool).await.map_err(database)
    }

    /// The ids of those whose TTL has run out, or that have been paused for too long.
    pub async fn expired_sandboxes(&self) -> Result<Vec<String>> {
        let expired = query_scalar(
            "SELECT id FROM sandboxes WHERE expires_at <= $1 AND committed = 1 AND (state = 'running' OR on_expiry = 'delete') \
             UNION ALL SELECT id FROM sandboxes WHERE deletes_at <= $1 AND moving = 0",
        );
        expired.bind(now()).fetch_all(&self.pool).await.map_err(database)
    }

    pub async fn sandbox_ids(&self) -> Result<Vec<String>> {
        query_scalar("SELECT id FROM sandboxes").fetch_all(&self.pool).await.map_err(database)
    }

    pub async fn count_sandboxes_by_state(&self, team: &str) -> Result<Vec<(String, i64)>> {
        let count =
            query_as("SELECT state, COUNT(*) FROM sandboxes WHERE team = $1 GROUP BY state").bind(team);
        count.fetch_all(&self.pool).await.map_err(database)
    }

    pub async fn set_expiry(&self, id: &str, ttl: Option<i64>, on_expiry: Option<&str>) -> Result<()> {
        query(
            "UPDATE sandboxes SET ttl = COALESCE($2, ttl), ttl_left = COALESCE($2, ttl_left), on_expiry = COALESCE($3, on_expiry), \
             expires_at = CASE WHEN expires_at IS NOT NULL THEN COALESCE($4, expires_at) END WHERE id = $1",
        )
        .bind(id)
        .bind(ttl)
        .bind(on_expiry)
        .bind(ttl.map(|ttl| now() + ttl))
        .execute(&self.pool)
        .await
        .map_err(database)
        .map(drop)
    }

    pub async fn set_paused_ttl(&self, id: &str, ttl: Option<i64>) -> Result<()> {
        let set = query(
            "UPDATE sandboxes SET paused_ttl = $2, deletes_at = CASE WHEN state = 'paused' THEN CAST($3 AS BIGINT) END WHERE id = $1",
        );
        let set = set.bind(id).bind(ttl).bind(ttl.map(|ttl| now() + ttl));
        set.execute(&self.pool).await.map_err(database).map(drop)
    }

    /// A running sandbox keeps any later end that it has. A paused one gets just this long when it runs again.
    pub async fn keep_for(&self, id: &str, span: i64) -> Result<()> {
        let keep = query(
            "UPDATE sandboxes SET ttl_left = $2, expires_at = CASE WHEN expires_at < $3 THEN $3 ELSE expires_at END \
             WHERE id = $1",
        );
        keep.bind(id).bind(span).bind(now() + span).execute(&self.pool).await.map_err(database).map(drop)
    }

    pub async fn count_turn(&self, id: &str) -> Result<()> {
        self.run(query("UPDATE sandboxes SET turns = turns + 1 WHERE id = $1").bind(id)).await.map(drop)
    }

    /// Commits that branch and abandons its siblings, whose ids it returns too.
    pub async fn commit_branch(&self, id: &str, branched_from: &str) -> Result<Vec<String>> {
        let commit = query_scalar(
            "UPDATE sandboxes SET branch = CASE WHEN id = $1 THEN 'committed' ELSE 'abandoned' END, \
             grant_revision = grant_revision + 1 WHERE branched_from = $2 AND branch = 'speculative' RETURNING id",
        );
        commit.bind(id).bind(branched_from).fetch_all(&self.pool).await.map_err(database)
    }

    pub async fn set_public(&self, id: &str, port: u16, public: bool) -> Result<()> {
        let set = query(if public {
            "INSERT INTO public_ports (sandbox, port) SELECT id, $2 FROM sandboxes WHERE id = $1 ON CONFLICT DO NOTHING"
        } else {
            "DELETE FROM public_ports WHERE sandbox = $1 AND port = $2"
        });
        set.bind(id).bind(i64::from(port)).execute(&self.pool).await.map_err(database).map(drop)
    }

    /// Returns its node, whether it had been committed, and whether it has volumes.
    pub async fn delete_sandbox(&self, id: &str) -> Result<Option<(String, bool, bool)>> {
        let delete =
            query_as("DELETE FROM sandboxes WHERE id = $1 RETURNING node, committed, volumes").bind(id);
        let row: Option<(String, i64, String)> = delete.fetch_all(&self.pool).await.map_err(database)?.pop();
        Ok(row.map(|(node, committed, volumes)| (node, committed == 1, volumes != "[]")))
    }
}

async fn commit(connection: &mut sqlx::AnyConnection, status: &Status) -> sqlx::Result<Option<SandboxRow>> {
    let sql =
        mirror!(", committed = 1 WHERE id = $1 AND epoch = $10 AND revision <= $2 RETURNING ", columns!());
    let mut rows = mirroring(sql, status).fetch_all(&mut *connection).await?;
    if rows.is_empty() {
        // The node may have reported something later.
        let commit =
            query(concat!("UPDATE sandboxes SET committed = 1 WHERE id = $1 RETURNING ", columns!()));
        rows = commit.bind(&status.id).fetch_all(connection).await?;
    }
    rows.first().map(SandboxRow::from_row).transpose()
}

fn mirroring(sql: &'static str, status: &Status) -> Statement {
    let head = status.head.clone().unwrap_or_default();
    let is = |activity| i64::from(status.state() == State::Running && status.activity() == activity);
    query(sql)
        .bind(status.id.clone())
        .bind(status.revision as i64)
        .bind(state_name(status.state()))
        .bind(status.generation as i64)
        .bind(head.scope)
        .bind(head.id)
        .bind(status.fault.as_ref().map(|fault| fault.code.clone()))
        .bind(status.fault.as_ref().map(|fault| fault.message.replace('\0', "")))
        .bind(now())
        .bind(status.epoch as i64)
        .bind(is(Activity::Waiting))
        .bind(is(Activity::Parked))
}
