-- One schema for SQLite and PostgreSQL, so only TEXT and BIGINT. Times and spans are microseconds,
-- flags are 0 or 1, and maps and grants are JSON. The clock and the triggers are written as SQLite has
-- them, and src/catalog/dialect.rs rewords them. A `replica` column names who is at work on the row.

CREATE VIEW clock AS SELECT CAST(unixepoch('subsec') * 1000000 AS BIGINT) AS now;

CREATE TABLE settings (
    name  TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

CREATE TABLE teams (
    id                TEXT PRIMARY KEY,
    name              TEXT NOT NULL UNIQUE,
    e2b_grant         TEXT,
    removed           BIGINT NOT NULL DEFAULT 0,
    max_sandboxes     BIGINT,
    max_cpus          BIGINT,
    max_memory_bytes  BIGINT,
    max_stored_bytes  BIGINT,
    max_rate          BIGINT,
    share             BIGINT,
    -- The triggers keep the rest. Setting `over_quota` is how one refuses.
    used_sandboxes    BIGINT NOT NULL DEFAULT 0,
    used_cpus         BIGINT NOT NULL DEFAULT 0,
    used_memory_bytes BIGINT NOT NULL DEFAULT 0,
    used_stored_bytes BIGINT NOT NULL DEFAULT 0,
    last_event        BIGINT NOT NULL DEFAULT 0,
    over_quota        BIGINT NOT NULL DEFAULT 0 CHECK (over_quota = 0)
);

-- The time up to which a team has spent its requests.
CREATE TABLE rates (
    team        TEXT PRIMARY KEY REFERENCES teams (id),
    spent_until BIGINT NOT NULL
);

-- Each has the hash of a secret, or a claim of an OIDC token, or else only holds the grant of the agent of its id.
CREATE TABLE api_keys (
    id         TEXT PRIMARY KEY,
    team       TEXT NOT NULL REFERENCES teams (id),
    name       TEXT NOT NULL,
    sha256     TEXT UNIQUE,
    claim      TEXT,
    role       TEXT NOT NULL,
    ceiling    TEXT,
    made_by    TEXT,
    created_at BIGINT NOT NULL,
    expires_at BIGINT,
    revoked_at BIGINT,
    -- As in `sandboxes`.
    grant_revision BIGINT NOT NULL DEFAULT 0,
    history    TEXT NOT NULL,
    awaited    TEXT NOT NULL DEFAULT ''
);
CREATE INDEX api_keys_in_order ON api_keys (team, created_at, id);
CREATE INDEX api_keys_by_claim ON api_keys (claim) WHERE claim IS NOT NULL;
CREATE INDEX api_keys_by_maker ON api_keys (made_by);

CREATE TABLE replicas (
    id        TEXT PRIMARY KEY,
    seen_at   BIGINT NOT NULL,
    -- What no guest may reach, separated by spaces.
    addresses TEXT NOT NULL
);

CREATE TABLE locks (
    name    TEXT PRIMARY KEY,
    replica TEXT NOT NULL REFERENCES replicas (id) ON DELETE CASCADE
);

-- Starts that wait for room.
CREATE TABLE waiters (
    id      TEXT PRIMARY KEY,
    team    TEXT NOT NULL,
    replica TEXT NOT NULL REFERENCES replicas (id) ON DELETE CASCADE,
    need    TEXT NOT NULL
);

CREATE TABLE nodes (
    id          TEXT PRIMARY KEY,
    name        TEXT UNIQUE,
    changed_at  BIGINT NOT NULL,
    seen_at     BIGINT NOT NULL,
    -- By the longest terms that any replica has given it: when it counts as dead, and when all its gates have closed.
    dead_at     BIGINT NOT NULL DEFAULT 0,
    mute_at     BIGINT NOT NULL DEFAULT 0,
    removed     BIGINT NOT NULL DEFAULT 0,
    down        BIGINT NOT NULL DEFAULT 1,
    draining    BIGINT NOT NULL DEFAULT 0,
    -- Its next report must list every sandbox.
    report_all  BIGINT NOT NULL DEFAULT 1,
    -- Parts of its latest reports, as protocol buffers in base64.
    description TEXT NOT NULL DEFAULT '',
    report      TEXT NOT NULL DEFAULT '',
    -- Why its drain is held up.
    problem     TEXT
);

CREATE TABLE join_tokens (
    sha256     TEXT PRIMARY KEY,
    expires_at BIGINT NOT NULL,
    -- Once it has been used: by whom, and the hash of that one's public key.
    node       TEXT,
    key_sha256 TEXT
);

-- Builds and templates whose secrets a node may ask for.
CREATE TABLE errands (
    node       TEXT NOT NULL,
    holder     TEXT NOT NULL,
    team       TEXT NOT NULL,
    grant_json TEXT NOT NULL,
    expires_at BIGINT NOT NULL,
    PRIMARY KEY (node, holder)
);

-- The stock templates that the cluster uses, and the node that made each.
CREATE TABLE stock (
    name     TEXT PRIMARY KEY,
    node     TEXT NOT NULL,
    template TEXT NOT NULL
);

-- Uploads that replicas share through the store. A key's row leads to the blob of that digest.
CREATE TABLE uploads (
    team    TEXT NOT NULL,
    name    TEXT NOT NULL,
    digest  TEXT NOT NULL,
    folder  TEXT NOT NULL,
    parts   BIGINT NOT NULL,
    used_at BIGINT NOT NULL,
    PRIMARY KEY (team, name)
);

-- A position is taken under the team's row lock, so events commit in its order.
CREATE TABLE events (
    team       TEXT NOT NULL,
    position   BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    kind       TEXT NOT NULL,
    sandbox    TEXT NOT NULL,
    node       TEXT NOT NULL,
    detail     TEXT,
    PRIMARY KEY (team, position)
);
CREATE INDEX events_by_age ON events (created_at);

-- The spans, now ended, in which sandboxes ran.
CREATE TABLE runs (
    team         TEXT NOT NULL,
    sandbox      TEXT NOT NULL,
    labels       TEXT NOT NULL,
    cpus         BIGINT NOT NULL,
    memory_bytes BIGINT NOT NULL,
    started_at   BIGINT NOT NULL,
    ended_at     BIGINT NOT NULL
);
CREATE INDEX runs_by_team ON runs (team, ended_at);
CREATE INDEX runs_by_age ON runs (ended_at);

CREATE TABLE sandboxes (
    id            TEXT PRIMARY KEY,
    team          TEXT NOT NULL REFERENCES teams (id),
    name          TEXT,
    created_at    BIGINT NOT NULL,
    -- Shared by all sandboxes and snapshots that descend from one create.
    family        TEXT NOT NULL,
    template      TEXT NOT NULL,
    template_id   TEXT NOT NULL,
    default_user  TEXT NOT NULL,
    workdir       TEXT NOT NULL,
    cpus          BIGINT NOT NULL,
    memory_bytes  BIGINT NOT NULL,
    disk_bytes    BIGINT NOT NULL,
    env           TEXT NOT NULL,
    -- The volume slots, and how many of the first hold copies rather than the volumes themselves.
    volumes       TEXT NOT NULL,
    copied_slots  BIGINT NOT NULL,
    labels        TEXT NOT NULL,
    grant_json    TEXT NOT NULL,
    -- Rises at each change of the grant, or of the next three.
    grant_revision BIGINT NOT NULL DEFAULT 0,
    -- Its labels, and the targets of its deferred calls whose replies it has not had. Both are separated by spaces.
    history       TEXT NOT NULL,
    awaited       TEXT NOT NULL DEFAULT '',
    branch        TEXT,
    -- Shared by the branches of which one can be committed.
    branched_from TEXT,
    parent        TEXT,
    ttl           BIGINT NOT NULL,
    on_expiry     TEXT NOT NULL,
    traffic       TEXT NOT NULL,
    -- How long it may stay paused and, while it is, when that began and ends.
    paused_ttl    BIGINT,
    paused_at     BIGINT,
    deletes_at    BIGINT,
    -- What remains of the TTL while it is stopped, and when it ends while it runs.
    ttl_left      BIGINT NOT NULL,
    expires_at    BIGINT,
    -- 0 until the create or fork that makes it has succeeded as a whole.
    committed     BIGINT NOT NULL DEFAULT 0,
    replica       TEXT NOT NULL,
    placement     TEXT NOT NULL,
    leased        BIGINT NOT NULL,
    node          TEXT NOT NULL,
    epoch         BIGINT NOT NULL DEFAULT 1,
    -- 0 only if its node has no VM of it and is starting none, or has been taken for dead.
    holds         BIGINT NOT NULL DEFAULT 1,
    -- It is to run again, elsewhere: it is being drained or restored. This or `holds` counts against the quota.
    moving        BIGINT NOT NULL DEFAULT 0,
    -- While its node is taken for dead: from when the VM that may still be there can no longer act.
    fenced_at     BIGINT,
    running_since BIGINT,
    -- The template's snapshot that it began at, as SCOPE/ID.
    booted        TEXT,
    -- The node protocol's `Options`, in base64.
    options       TEXT NOT NULL,
    turns         BIGINT NOT NULL DEFAULT 0,
    -- For the step cache: what it is known to be exactly like, and the snapshot that it has yet to be moved to.
    step_state    TEXT,
    step_due      TEXT,
    -- The rest mirrors the node's latest report.
    revision      BIGINT NOT NULL DEFAULT 0,
    state         TEXT NOT NULL DEFAULT 'starting',
    generation    BIGINT NOT NULL DEFAULT 1,
    head_scope    TEXT NOT NULL DEFAULT '',
    head          TEXT NOT NULL DEFAULT '',
    error_code    TEXT,
    error_message TEXT,
    waiting       BIGINT NOT NULL DEFAULT 0,
    parked        BIGINT NOT NULL DEFAULT 0,
    UNIQUE (team, name)
);
CREATE INDEX sandboxes_in_order ON sandboxes (team, created_at, id);
CREATE INDEX sandboxes_by_family ON sandboxes (family);
CREATE INDEX sandboxes_by_expiry ON sandboxes (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX sandboxes_by_deletion ON sandboxes (deletes_at) WHERE deletes_at IS NOT NULL;
CREATE INDEX sandboxes_by_node ON sandboxes (node);
CREATE INDEX sandboxes_in_doubt ON sandboxes (id)
    WHERE committed = 0 OR moving = 1 OR (holds = 1 AND state <> 'running');
CREATE INDEX sandboxes_by_head ON sandboxes (head);
CREATE INDEX sandboxes_by_step ON sandboxes (step_due) WHERE step_due IS NOT NULL;
CREATE INDEX sandboxes_by_branch ON sandboxes (branched_from) WHERE branched_from IS NOT NULL;

CREATE TABLE public_ports (
    sandbox TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    port    BIGINT NOT NULL,
    PRIMARY KEY (sandbox, port)
);

CREATE TABLE snapshots (
    id           TEXT PRIMARY KEY,
    team         TEXT NOT NULL REFERENCES teams (id),
    name         TEXT,
    created_at   BIGINT NOT NULL,
    family       TEXT NOT NULL,
    template     TEXT NOT NULL,
    template_id  TEXT NOT NULL,
    default_user TEXT NOT NULL,
    workdir      TEXT NOT NULL,
    cpus         BIGINT NOT NULL,
    memory_bytes BIGINT NOT NULL,
    disk_bytes   BIGINT NOT NULL,
    env          TEXT NOT NULL,
    volumes      TEXT NOT NULL,
    history      TEXT NOT NULL,
    -- The nearest ancestor that has not been removed.
    parent       TEXT,
    sandbox      TEXT NOT NULL,
    origin       TEXT NOT NULL,
    -- 'requested', 'captured', 'durable' or 'removed'. A removed row stays until its manifest is collected,
    -- and meanwhile leads its sandbox to the parent.
    state        TEXT NOT NULL DEFAULT 'requested',
    stored_bytes BIGINT NOT NULL DEFAULT 0,
    disk_only    BIGINT NOT NULL,
    -- Where it was taken, and what its RAM needs to resume.
    node         TEXT NOT NULL,
    platform     TEXT NOT NULL,
    replica      TEXT NOT NULL,
    -- 0 if only a fork or pause made it, so that it goes when no sandbox is at it. That of a turn also waits for its sandbox to go.
    kept         BIGINT NOT NULL,
    turn         BIGINT,
    -- The turns up to this one changed nothing more.
    last_turn    BIGINT,
    expires_at   BIGINT,
    UNIQUE (team, name)
);
CREATE INDEX snapshots_in_order ON snapshots (team, created_at, id);
CREATE INDEX snapshots_by_family ON snapshots (family);
CREATE INDEX snapshots_by_parent ON snapshots (parent);
CREATE INDEX snapshots_by_turn ON snapshots (sandbox, turn) WHERE turn IS NOT NULL;
CREATE INDEX snapshots_by_state ON snapshots (state, kept);
CREATE INDEX snapshots_by_expiry ON snapshots (expires_at);

CREATE TABLE volumes (
    id         TEXT PRIMARY KEY,
    team       TEXT NOT NULL REFERENCES teams (id),
    name       TEXT,
    created_at BIGINT NOT NULL,
    size_bytes BIGINT NOT NULL,
    replica    TEXT NOT NULL,
    -- 'requested', 'ready' or 'removed'. A removed row stays until its manifest is collected.
    state      TEXT NOT NULL DEFAULT 'requested',
    UNIQUE (team, name)
);
CREATE INDEX volumes_in_order ON volumes (team, created_at, id);

-- A row outlasts its sandbox's, until what that wrote has been saved.
CREATE TABLE mounts (
    volume  TEXT NOT NULL REFERENCES volumes (id),
    sandbox TEXT NOT NULL,
    writes  BIGINT NOT NULL,
    -- Once the sandbox is deleted: where it was and, if it was still being created, by whom.
    node    TEXT,
    replica TEXT,
    PRIMARY KEY (volume, sandbox)
);
CREATE INDEX mounts_by_sandbox ON mounts (sandbox);

-- The disks that builds have made.
CREATE TABLE steps (
    id         TEXT PRIMARY KEY,
    team       TEXT NOT NULL REFERENCES teams (id),
    -- Of what made it, while it is the cached result of that.
    digest     TEXT,
    -- 'requested', 'ready' or 'removed'. A removed row stays until its manifest is collected.
    state      TEXT NOT NULL DEFAULT 'requested',
    disk_bytes BIGINT NOT NULL DEFAULT 0,
    used_bytes BIGINT NOT NULL DEFAULT 0,
    -- 0 if it goes once no build or template needs it.
    kept       BIGINT NOT NULL DEFAULT 0,
    used_at    BIGINT NOT NULL,
    UNIQUE (team, digest)
);

-- Each is one version. It goes once it has no name.
CREATE TABLE templates (
    id         TEXT PRIMARY KEY,
    team       TEXT NOT NULL REFERENCES teams (id),
    created_at BIGINT NOT NULL,
    used_at    BIGINT NOT NULL,
    -- A step's, or a stock template's.
    disk_scope TEXT NOT NULL,
    disk       TEXT NOT NULL,
    settings   TEXT NOT NULL
);
CREATE INDEX templates_in_order ON templates (team, created_at, id);
CREATE INDEX templates_by_disk ON templates (disk);

CREATE TABLE template_names (
    team     TEXT NOT NULL REFERENCES teams (id),
    name     TEXT NOT NULL,
    template TEXT NOT NULL REFERENCES templates (id),
    asked_at BIGINT NOT NULL,
    PRIMARY KEY (team, name)
);
CREATE INDEX template_names_by_template ON template_names (template);

CREATE TABLE builds (
    id         TEXT PRIMARY KEY,
    team       TEXT NOT NULL REFERENCES teams (id),
    created_at BIGINT NOT NULL,
    summary    TEXT NOT NULL,
    log        TEXT NOT NULL,
    log_offset BIGINT NOT NULL,
    -- Absent once it has ended.
    replica    TEXT,
    cancelled  BIGINT NOT NULL DEFAULT 0
);
CREATE INDEX builds_running ON builds (team) WHERE replica IS NOT NULL;
CREATE INDEX builds_in_order ON builds (team, created_at, id);

-- Builds that were announced before their steps were known.
CREATE TABLE drafts (
    id         TEXT PRIMARY KEY,
    team       TEXT NOT NULL REFERENCES teams (id),
    created_at BIGINT NOT NULL,
    -- Its first name without the tag, and the request so far.
    name       TEXT NOT NULL,
    request    TEXT NOT NULL,
    build      TEXT
);
CREATE INDEX drafts_by_name ON drafts (team, name, created_at);

CREATE TABLE pools (
    team         TEXT NOT NULL REFERENCES teams (id),
    name         TEXT NOT NULL,
    -- In these three, 0 stands for the template's own.
    cpus         BIGINT NOT NULL,
    memory_bytes BIGINT NOT NULL,
    disk_bytes   BIGINT NOT NULL,
    size         BIGINT NOT NULL,
    PRIMARY KEY (team, name, cpus, memory_bytes, disk_bytes)
);

CREATE TABLE secrets (
    team            TEXT NOT NULL REFERENCES teams (id),
    name            TEXT NOT NULL,
    version         BIGINT NOT NULL,
    -- These two are lists, separated by spaces.
    hosts           TEXT NOT NULL,
    env             TEXT NOT NULL,
    scheme          TEXT NOT NULL,
    allow_plaintext BIGINT NOT NULL,
    -- An envelope that holds the value and, for a login, what refreshes it.
    sealed          TEXT NOT NULL,
    problem         TEXT,
    labels          TEXT NOT NULL,
    created_at      BIGINT NOT NULL,
    updated_at      BIGINT NOT NULL,
    PRIMARY KEY (team, name)
);

-- The certificate authorities of the gate and of the fleet.
CREATE TABLE authorities (
    name       TEXT PRIMARY KEY,
    sealed     TEXT NOT NULL,
    created_at BIGINT NOT NULL
);

-- The sandboxes and keys that have a budget or take part in a delegation. A row stays while any descends from it.
CREATE TABLE holders (
    id                 TEXT PRIMARY KEY,
    parent             TEXT,
    created_at         BIGINT NOT NULL,
    -- Money is in millionths of a dollar.
    max_requests       BIGINT,
    max_tokens         BIGINT,
    max_usd            BIGINT,
    max_irreversible   BIGINT,
    spent_requests     BIGINT NOT NULL DEFAULT 0,
    spent_tokens       BIGINT NOT NULL DEFAULT 0,
    spent_usd          BIGINT NOT NULL DEFAULT 0,
    spent_irreversible BIGINT NOT NULL DEFAULT 0
);
CREATE INDEX holders_by_parent ON holders (parent) WHERE parent IS NOT NULL;

-- Narrowings that have yet to reach all that descends from the holder.
CREATE TABLE cascades (
    holder     TEXT NOT NULL,
    revision   BIGINT NOT NULL,
    grant_json TEXT NOT NULL,
    replica    TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    PRIMARY KEY (holder, revision)
);

CREATE TABLE grant_changes (
    holder      TEXT NOT NULL,
    revision    BIGINT NOT NULL,
    created_at  BIGINT NOT NULL,
    made_by     TEXT NOT NULL,
    widens      BIGINT NOT NULL,
    before_json TEXT NOT NULL,
    after_json  TEXT NOT NULL,
    PRIMARY KEY (holder, revision)
);

CREATE TABLE policies (
    team       TEXT NOT NULL,
    version    BIGINT NOT NULL,
    -- Counts those of all teams, in the order that they were committed.
    serial     BIGINT NOT NULL UNIQUE,
    created_at BIGINT NOT NULL,
    made_by    TEXT NOT NULL,
    widens     BIGINT NOT NULL,
    text       TEXT NOT NULL,
    PRIMARY KEY (team, version)
);

-- A team's webhook, sealed, and under no team the price table.
CREATE TABLE documents (
    team TEXT NOT NULL,
    name TEXT NOT NULL,
    text TEXT NOT NULL,
    PRIMARY KEY (team, name)
);

-- Deferred calls. The API's `Approval` describes the states.
CREATE TABLE held (
    id         TEXT PRIMARY KEY,
    team       TEXT NOT NULL,
    holder     TEXT NOT NULL,
    -- The key that made the call, if one did.
    asked_by   TEXT,
    state      TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    deadline   BIGINT NOT NULL,
    -- Orders the queue.
    place      BIGINT NOT NULL,
    decision   TEXT NOT NULL,
    reason     TEXT NOT NULL,
    effect     TEXT NOT NULL,
    target     TEXT NOT NULL,
    digest     TEXT NOT NULL,
    summary    TEXT NOT NULL,
    goal       TEXT,
    intent     TEXT,
    approver   TEXT,
    comment    TEXT,
    outcome    TEXT,
    -- Its caller has had the answer, so the same call is a new one.
    collected  BIGINT NOT NULL DEFAULT 0,
    replica    TEXT,
    -- When the webhook is next told, and how often that has been tried.
    tell_at    BIGINT,
    tries      BIGINT NOT NULL DEFAULT 0,
    -- Both are sealed.
    request    TEXT NOT NULL,
    reply      TEXT
);
CREATE UNIQUE INDEX held_by_digest ON held (holder, digest) WHERE collected = 0;
CREATE INDEX held_by_holder ON held (holder, created_at);
CREATE INDEX held_in_order ON held (team, place, id);
CREATE INDEX held_by_state ON held (state, deadline);

CREATE TABLE tool_servers (
    team     TEXT NOT NULL REFERENCES teams (id),
    name     TEXT NOT NULL,
    spec     TEXT NOT NULL,
    -- The definitions that callers see, with their versions, and what the server last offered.
    accepted TEXT NOT NULL,
    offered  TEXT NOT NULL,
    -- Of a local one, once it has been greeted: SANDBOX/PROCESS/DIGEST, by the digest of its machine's settings.
    process  TEXT,
    -- The id of its template, as of when it was registered.
    template TEXT,
    PRIMARY KEY (team, name)
);

CREATE TABLE tool_rates (
    team        TEXT NOT NULL,
    tool        TEXT NOT NULL,
    spent_until BIGINT NOT NULL,
    PRIMARY KEY (team, tool)
);

-- Each team's audit log, in the lines that an export has.
CREATE TABLE audit (
    team     TEXT NOT NULL,
    position BIGINT NOT NULL,
    line     TEXT NOT NULL,
    PRIMARY KEY (team, position)
);

-- The signed checkpoints at both ends of that.
CREATE TABLE chains (
    team            TEXT PRIMARY KEY,
    start_position  BIGINT NOT NULL,
    start_hash      TEXT NOT NULL,
    start_signature TEXT NOT NULL,
    end_position    BIGINT NOT NULL,
    end_hash        TEXT NOT NULL,
    end_signature   TEXT NOT NULL
);

-- These two are indexes of the log.
CREATE TABLE decisions (
    id           TEXT PRIMARY KEY,
    team         TEXT NOT NULL,
    position     BIGINT NOT NULL,
    -- The node or replica that it is from.
    spool        TEXT NOT NULL,
    sandbox      TEXT NOT NULL,
    created_at   BIGINT NOT NULL,
    kind         TEXT NOT NULL,
    verdict      TEXT NOT NULL,
    effect       TEXT,
    approval     TEXT,
    leaves_marks BIGINT NOT NULL,
    -- The sum of its outcomes.
    outcome      TEXT,
    input_digest TEXT,
    input_bytes  BIGINT,
    tokens       BIGINT,
    compensation TEXT,
    compensated  BIGINT NOT NULL DEFAULT 0
);
CREATE INDEX decisions_in_order ON decisions (team, created_at, id);
CREATE INDEX decisions_by_sandbox ON decisions (sandbox, created_at, id);
CREATE INDEX decisions_by_approval ON decisions (approval) WHERE approval IS NOT NULL;

CREATE TABLE grant_records (
    team     TEXT NOT NULL,
    digest   TEXT NOT NULL,
    position BIGINT NOT NULL,
    PRIMARY KEY (team, digest, position)
);

-- How much of each audit spool is in the log, and the hash of the last line of that.
CREATE TABLE spools (
    node      TEXT PRIMARY KEY,
    read_upto BIGINT NOT NULL,
    hash      TEXT NOT NULL
);

-- The API's `Task` describes the states.
CREATE TABLE tasks (
    id         TEXT PRIMARY KEY,
    team       TEXT NOT NULL REFERENCES teams (id),
    created_at BIGINT NOT NULL,
    -- The key that it runs under.
    made_by    TEXT NOT NULL,
    state      TEXT NOT NULL DEFAULT 'queued',
    priority   BIGINT NOT NULL,
    deadline   BIGINT NOT NULL,
    command    TEXT NOT NULL,
    -- Sealed.
    request    TEXT NOT NULL,
    size       BIGINT NOT NULL,
    ended      BIGINT NOT NULL DEFAULT 0,
    succeeded  BIGINT NOT NULL DEFAULT 0,
    lost       BIGINT NOT NULL DEFAULT 0,
    failed_starts BIGINT NOT NULL DEFAULT 0,
    replica    TEXT,
    problem    TEXT,
    started_at BIGINT,
    ended_at   BIGINT
);
CREATE INDEX tasks_in_order ON tasks (team, created_at, id);
CREATE INDEX tasks_by_end ON tasks (ended_at);
CREATE INDEX tasks_in_line ON tasks (team, priority DESC, created_at) WHERE state = 'queued';
CREATE INDEX tasks_by_deadline ON tasks (deadline) WHERE ended_at IS NULL;
CREATE INDEX tasks_in_hand ON tasks (replica) WHERE replica IS NOT NULL;

-- A row goes once what it waits for has succeeded.
CREATE TABLE task_waits (
    task    TEXT NOT NULL REFERENCES tasks (id) ON DELETE CASCADE,
    earlier TEXT NOT NULL,
    PRIMARY KEY (task, earlier)
);

CREATE TABLE rollouts (
    task        TEXT NOT NULL REFERENCES tasks (id) ON DELETE CASCADE,
    number      BIGINT NOT NULL,
    attempts    BIGINT NOT NULL DEFAULT 0,
    -- It is named before it is made, and `has_sandbox` is 1 until it is known to be gone.
    sandbox     TEXT,
    has_sandbox BIGINT NOT NULL DEFAULT 0,
    -- Its place among the results, from 1. The result is sealed, and absent if its task was ended.
    position    BIGINT,
    result      TEXT,
    PRIMARY KEY (task, number)
);
CREATE INDEX rollouts_to_clear ON rollouts (task) WHERE has_sandbox = 1 AND position IS NOT NULL;

CREATE TABLE cached_steps (
    team       TEXT NOT NULL REFERENCES teams (id),
    digest     TEXT NOT NULL,
    -- Sealed. It is absent for a step that cannot be cached, so that nobody waits for it.
    result     TEXT,
    -- Absent for a read-only step.
    snapshot   TEXT,
    history    TEXT NOT NULL,
    expires_at BIGINT NOT NULL,
    PRIMARY KEY (team, digest)
);
CREATE INDEX cached_steps_by_expiry ON cached_steps (expires_at);

CREATE TABLE recordings (
    id         TEXT PRIMARY KEY,
    team       TEXT NOT NULL REFERENCES teams (id),
    created_at BIGINT NOT NULL,
    snapshot   TEXT NOT NULL,
    -- These two are its sandbox's. The grant is the latest under which a step was taken.
    options    TEXT NOT NULL,
    grant_json TEXT NOT NULL,
    steps      BIGINT NOT NULL DEFAULT 0,
    is_open    BIGINT NOT NULL DEFAULT 1
);
CREATE INDEX recordings_in_order ON recordings (team, created_at, id);
CREATE INDEX recordings_by_age ON recordings (created_at);

CREATE TABLE recorded_steps (
    recording  TEXT NOT NULL REFERENCES recordings (id) ON DELETE CASCADE,
    -- The same for a call that is made again.
    name       TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    -- Sealed.
    step       TEXT NOT NULL,
    PRIMARY KEY (recording, name)
);

-- The API's `Agent` describes the states.
CREATE TABLE agents (
    id          TEXT PRIMARY KEY REFERENCES api_keys (id) ON DELETE CASCADE,
    team        TEXT NOT NULL,
    name        TEXT NOT NULL,
    parent      TEXT,
    created_at  BIGINT NOT NULL,
    version     BIGINT NOT NULL,
    priority    BIGINT NOT NULL,
    state       TEXT NOT NULL DEFAULT 'waiting',
    waiting_for TEXT,
    subject     TEXT,
    -- Sealed.
    question    TEXT,
    problem     TEXT,
    wakes_at    BIGINT NOT NULL DEFAULT 0,
    -- It goes on with a slot for tools, and not one for reasoning.
    needs_tools BIGINT NOT NULL DEFAULT 0,
    -- Of its latest turns, in a row.
    failures    BIGINT NOT NULL DEFAULT 0,
    replica     TEXT,
    -- Once it is stopped: since when nothing has been left of its grant and its sandboxes.
    cleared_at  BIGINT,
    UNIQUE (team, name)
);
CREATE INDEX agents_in_order ON agents (team, created_at, id);
CREATE INDEX agents_by_parent ON agents (parent) WHERE parent IS NOT NULL;
CREATE INDEX agents_in_hand ON agents (team) WHERE replica IS NOT NULL;
CREATE INDEX agents_to_clear ON agents (id) WHERE state = 'stopped' AND cleared_at IS NULL;
CREATE INDEX agents_to_retire ON agents (created_at) WHERE parent IS NOT NULL AND state <> 'stopped';

CREATE TABLE agent_versions (
    agent     TEXT NOT NULL REFERENCES agents (id) ON DELETE CASCADE,
    version   BIGINT NOT NULL,
    -- Sealed.
    manifest  TEXT NOT NULL,
    -- Its digest, and the owner of its parcel.
    component TEXT,
    parcel    TEXT,
    PRIMARY KEY (agent, version)
);
CREATE INDEX agent_versions_by_component ON agent_versions (component) WHERE component IS NOT NULL;

CREATE TABLE agent_triggers (
    agent   TEXT NOT NULL REFERENCES agents (id) ON DELETE CASCADE,
    is_own  BIGINT NOT NULL,
    name    TEXT NOT NULL,
    kind    TEXT NOT NULL,
    -- The API's `Trigger`, sealed.
    spec    TEXT NOT NULL,
    -- When it fires, or at the end of what.
    due_at  BIGINT,
    subject TEXT,
    -- A webhook's secret comes from this and the master key.
    salt    TEXT NOT NULL,
    PRIMARY KEY (agent, is_own, name)
);
CREATE INDEX agent_triggers_by_time ON agent_triggers (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX agent_triggers_watching ON agent_triggers (subject) WHERE subject IS NOT NULL;

CREATE TABLE agent_turns (
    id         TEXT PRIMARY KEY,
    agent      TEXT NOT NULL REFERENCES agents (id) ON DELETE CASCADE,
    created_at BIGINT NOT NULL,
    kind       TEXT NOT NULL,
    name       TEXT NOT NULL,
    -- The same for a trigger that comes twice.
    occasion   TEXT NOT NULL,
    state      TEXT NOT NULL DEFAULT 'queued',
    version    BIGINT,
    -- How often the agent host has died under it.
    crashes    BIGINT NOT NULL DEFAULT 0,
    started_at BIGINT,
    ended_at   BIGINT,
    expires_at BIGINT,
    size       BIGINT NOT NULL DEFAULT 0,
    -- Both are sealed.
    payload    TEXT NOT NULL,
    ending     TEXT,
    UNIQUE (agent, occasion)
);
CREATE INDEX agent_turns_in_order ON agent_turns (agent, created_at, id);
CREATE INDEX agent_turns_open ON agent_turns (agent) WHERE ended_at IS NULL;
CREATE INDEX agent_turns_by_expiry ON agent_turns (expires_at);

-- A turn's journal. src/service/agents/journal.rs describes the states.
CREATE TABLE agent_steps (
    turn       TEXT NOT NULL REFERENCES agent_turns (id) ON DELETE CASCADE,
    number     BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    kind       TEXT NOT NULL,
    digest     TEXT NOT NULL,
    summary    TEXT NOT NULL,
    state      TEXT NOT NULL,
    tries      BIGINT NOT NULL,
    subject    TEXT,
    decision   TEXT,
    outcome    TEXT,
    -- Sealed, and kept only until the turn ends.
    reply      TEXT,
    PRIMARY KEY (turn, number)
);

-- Contexts, notes and retrieved content. Only the latest version of a note has no expiry.
CREATE TABLE agent_memory (
    agent      TEXT NOT NULL REFERENCES agents (id) ON DELETE CASCADE,
    class      TEXT NOT NULL,
    name       TEXT NOT NULL,
    version    BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    expires_at BIGINT,
    size       BIGINT NOT NULL,
    digest     TEXT NOT NULL,
    source     TEXT NOT NULL,
    labels     TEXT NOT NULL,
    -- Sealed.
    text       TEXT NOT NULL,
    PRIMARY KEY (agent, class, name, version)
);
CREATE INDEX agent_memory_by_expiry ON agent_memory (expires_at);

CREATE TABLE idempotent_calls (
    team       TEXT NOT NULL,
    call_key   TEXT NOT NULL,
    request    TEXT NOT NULL,
    -- Absent while the first call is running.
    response   TEXT,
    replica    TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    PRIMARY KEY (team, call_key)
);
CREATE INDEX idempotent_calls_by_age ON idempotent_calls (created_at);
CREATE INDEX idempotent_calls_running ON idempotent_calls (replica) WHERE response IS NULL;

-- Quotas, events and usage follow from the rows in the same statement, so no path can miss them.

CREATE TRIGGER quota_at_create AFTER INSERT ON sandboxes FOR EACH ROW WHEN (NEW.holds = 1)
BEGIN
    UPDATE teams SET used_sandboxes = used_sandboxes + 1,
        used_cpus = used_cpus + NEW.cpus,
        used_memory_bytes = used_memory_bytes + NEW.memory_bytes,
        over_quota = CASE WHEN (used_sandboxes + 1 > max_sandboxes OR used_cpus + NEW.cpus > max_cpus
            OR used_memory_bytes + NEW.memory_bytes > max_memory_bytes OR used_stored_bytes > max_stored_bytes) THEN 1 ELSE 0 END
    WHERE id = NEW.team;
END;

-- A sandbox that is found running, or is to be restored, counts without being asked.
CREATE TRIGGER quota_at_start AFTER UPDATE ON sandboxes FOR EACH ROW WHEN ((NEW.holds | NEW.moving) > (OLD.holds | OLD.moving))
BEGIN
    UPDATE teams SET used_sandboxes = used_sandboxes + 1,
        used_cpus = used_cpus + NEW.cpus * (1 - NEW.parked),
        used_memory_bytes = used_memory_bytes + NEW.memory_bytes * (1 - NEW.parked),
        over_quota = CASE WHEN NEW.state <> 'running' AND NEW.moving = 0
            AND (used_sandboxes + 1 > max_sandboxes OR used_cpus + NEW.cpus > max_cpus
            OR used_memory_bytes + NEW.memory_bytes > max_memory_bytes) THEN 1 ELSE 0 END
    WHERE id = NEW.team;
END;

CREATE TRIGGER quota_at_stop AFTER UPDATE ON sandboxes FOR EACH ROW WHEN ((NEW.holds | NEW.moving) < (OLD.holds | OLD.moving))
BEGIN
    UPDATE teams SET used_sandboxes = used_sandboxes - 1,
        used_cpus = used_cpus - OLD.cpus * (1 - OLD.parked),
        used_memory_bytes = used_memory_bytes - OLD.memory_bytes * (1 - OLD.parked)
    WHERE id = OLD.team;
END;

CREATE TRIGGER quota_at_parking AFTER UPDATE ON sandboxes FOR EACH ROW WHEN (
    NEW.parked <> OLD.parked AND (NEW.holds | NEW.moving) = 1 AND (OLD.holds | OLD.moving) = 1
)
BEGIN
    UPDATE teams SET used_cpus = used_cpus + NEW.cpus * (OLD.parked - NEW.parked),
        used_memory_bytes = used_memory_bytes + NEW.memory_bytes * (OLD.parked - NEW.parked)
    WHERE id = NEW.team;
END;

CREATE TRIGGER quota_at_delete AFTER DELETE ON sandboxes FOR EACH ROW WHEN ((OLD.holds | OLD.moving) = 1)
BEGIN
    UPDATE teams SET used_sandboxes = used_sandboxes - 1,
        used_cpus = used_cpus - OLD.cpus * (1 - OLD.parked),
        used_memory_bytes = used_memory_bytes - OLD.memory_bytes * (1 - OLD.parked)
    WHERE id = OLD.team;
END;

CREATE TRIGGER event_at_change AFTER UPDATE ON sandboxes FOR EACH ROW WHEN (
    NEW.committed = 1 AND (OLD.committed = 0 OR NEW.state <> OLD.state OR NEW.generation <> OLD.generation)
)
BEGIN
    UPDATE teams SET last_event = last_event + 1 WHERE id = NEW.team;
    INSERT INTO events (team, position, created_at, kind, sandbox, node, detail)
    SELECT id, last_event, now, CASE
        WHEN OLD.committed = 0 THEN 'created'
        WHEN NEW.state = 'paused' AND NEW.moving = 1 THEN 'moving'
        WHEN NEW.state <> 'running' THEN NEW.state
        WHEN OLD.state = 'paused' AND OLD.moving = 1 THEN 'moved'
        WHEN OLD.state = 'paused' AND NEW.head = OLD.head THEN 'resumed'
        WHEN OLD.state = 'lost' AND (OLD.moving = 1 OR NEW.generation = OLD.generation) THEN 'recovered'
        ELSE 'rewound'
    END, NEW.id, NEW.node, NEW.error_message FROM teams, clock WHERE id = NEW.team;
END;

CREATE TRIGGER event_at_delete AFTER DELETE ON sandboxes FOR EACH ROW WHEN (OLD.committed = 1)
BEGIN
    UPDATE teams SET last_event = last_event + 1 WHERE id = OLD.team;
    INSERT INTO events (team, position, created_at, kind, sandbox, node, detail)
    SELECT id, last_event, now, 'deleted', OLD.id, OLD.node, NULL FROM teams, clock WHERE id = OLD.team;
END;

CREATE TRIGGER event_at_snapshot AFTER UPDATE ON snapshots FOR EACH ROW WHEN (NEW.state = 'durable' AND OLD.state <> 'durable' AND NEW.kept = 1)
BEGIN
    UPDATE teams SET last_event = last_event + 1 WHERE id = NEW.team;
    INSERT INTO events (team, position, created_at, kind, sandbox, node, detail)
    SELECT id, last_event, now, 'snapshot', NEW.sandbox, NEW.node, NEW.id FROM teams, clock WHERE id = NEW.team;
END;

-- An estimate, which each collection puts right.
CREATE TRIGGER stored_at_change AFTER UPDATE ON snapshots FOR EACH ROW WHEN ((NEW.state = 'durable') <> (OLD.state = 'durable'))
BEGIN
    UPDATE teams SET used_stored_bytes = CASE
        WHEN NEW.state = 'durable' THEN used_stored_bytes + NEW.stored_bytes
        WHEN used_stored_bytes > OLD.stored_bytes THEN used_stored_bytes - OLD.stored_bytes
        ELSE 0
    END WHERE id = NEW.team;
END;

CREATE TRIGGER run_at_stop AFTER UPDATE ON sandboxes FOR EACH ROW WHEN (OLD.running_since IS NOT NULL AND NEW.running_since IS NULL)
BEGIN
    INSERT INTO runs (team, sandbox, labels, cpus, memory_bytes, started_at, ended_at)
    SELECT OLD.team, OLD.id, OLD.labels, OLD.cpus, OLD.memory_bytes, OLD.running_since, now FROM clock;
END;

CREATE TRIGGER run_at_delete AFTER DELETE ON sandboxes FOR EACH ROW WHEN (OLD.running_since IS NOT NULL)
BEGIN
    INSERT INTO runs (team, sandbox, labels, cpus, memory_bytes, started_at, ended_at)
    SELECT OLD.team, OLD.id, OLD.labels, OLD.cpus, OLD.memory_bytes, OLD.running_since, now FROM clock;
END;

CREATE TRIGGER calls_at_delete AFTER DELETE ON sandboxes FOR EACH ROW WHEN (OLD.awaited <> '')
BEGIN
    UPDATE held SET state = 'dropped', collected = 1 WHERE holder = OLD.id AND state IN ('pending', 'held', 'released');
END;

CREATE TRIGGER mounts_at_delete AFTER DELETE ON sandboxes FOR EACH ROW WHEN (OLD.volumes <> '[]')
BEGIN
    UPDATE mounts SET node = OLD.node, replica = CASE WHEN OLD.committed = 0 THEN OLD.replica END
    WHERE sandbox = OLD.id;
END;
