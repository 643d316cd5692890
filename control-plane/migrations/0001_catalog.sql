-- One schema for SQLite and PostgreSQL, so only TEXT and BIGINT. Times and spans are microseconds,
-- flags are 0 or 1, and maps and grants are JSON.

CREATE TABLE teams (
    id        TEXT PRIMARY KEY,
    name      TEXT NOT NULL UNIQUE,
    e2b_grant TEXT
);

CREATE TABLE api_keys (
    sha256     TEXT PRIMARY KEY,
    team       TEXT NOT NULL REFERENCES teams (id),
    created_at BIGINT NOT NULL
);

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
    -- Rises at each `grant set`.
    grant_revision BIGINT NOT NULL DEFAULT 0,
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
    -- The rest mirrors the node's latest report.
    revision      BIGINT NOT NULL DEFAULT 0,
    state         TEXT NOT NULL DEFAULT 'starting',
    generation    BIGINT NOT NULL DEFAULT 1,
    head_scope    TEXT NOT NULL DEFAULT '',
    head          TEXT NOT NULL DEFAULT '',
    error_code    TEXT,
    error_message TEXT,
    UNIQUE (team, name)
);
CREATE INDEX sandboxes_in_order ON sandboxes (team, created_at, id);
CREATE INDEX sandboxes_by_family ON sandboxes (family);
CREATE INDEX sandboxes_by_expiry ON sandboxes (expires_at);
CREATE INDEX sandboxes_by_deletion ON sandboxes (deletes_at);
CREATE INDEX sandboxes_by_head ON sandboxes (head);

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
    -- The nearest ancestor that has not been removed.
    parent       TEXT,
    sandbox      TEXT NOT NULL,
    origin       TEXT NOT NULL,
    -- 'requested', 'captured', 'durable' or 'removed'. A removed row stays until its manifest is collected,
    -- and meanwhile leads its sandbox to the parent.
    state        TEXT NOT NULL DEFAULT 'requested',
    stored_bytes BIGINT NOT NULL DEFAULT 0,
    disk_only    BIGINT NOT NULL,
    -- 0 if only a fork or pause made it, so that it goes when no sandbox is at it.
    kept         BIGINT NOT NULL,
    expires_at   BIGINT,
    UNIQUE (team, name)
);
CREATE INDEX snapshots_in_order ON snapshots (team, created_at, id);
CREATE INDEX snapshots_by_family ON snapshots (family);
CREATE INDEX snapshots_by_parent ON snapshots (parent);
CREATE INDEX snapshots_by_state ON snapshots (state, kept);
CREATE INDEX snapshots_by_expiry ON snapshots (expires_at);

CREATE TABLE volumes (
    id         TEXT PRIMARY KEY,
    team       TEXT NOT NULL REFERENCES teams (id),
    name       TEXT,
    created_at BIGINT NOT NULL,
    size_bytes BIGINT NOT NULL,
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
    log_offset BIGINT NOT NULL
);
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

-- The gate's certificate authority. There is one row.
CREATE TABLE authorities (
    name       TEXT PRIMARY KEY,
    sealed     TEXT NOT NULL,
    created_at BIGINT NOT NULL
);

CREATE TABLE decisions (
    id         TEXT PRIMARY KEY,
    team       TEXT NOT NULL,
    sandbox    TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    kind       TEXT NOT NULL,
    host       TEXT NOT NULL,
    port       BIGINT,
    method     TEXT,
    path       TEXT,
    verdict    TEXT NOT NULL,
    reason     TEXT NOT NULL,
    effect     TEXT,
    secret     TEXT,
    secret_version BIGINT,
    outcome    TEXT
);
CREATE INDEX decisions_in_order ON decisions (team, created_at, id);
CREATE INDEX decisions_by_sandbox ON decisions (sandbox, created_at, id);

-- How much of each node's audit spool is in `decisions`.
CREATE TABLE spools (
    node      TEXT PRIMARY KEY,
    read_upto BIGINT NOT NULL
);

CREATE TABLE idempotent_calls (
    team       TEXT NOT NULL,
    call_key   TEXT NOT NULL,
    request    TEXT NOT NULL,
    -- Absent while the first call is running.
    response   TEXT,
    created_at BIGINT NOT NULL,
    PRIMARY KEY (team, call_key)
);
CREATE INDEX idempotent_calls_by_age ON idempotent_calls (created_at);
