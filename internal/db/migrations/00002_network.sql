-- +goose Up
-- Network rules, bindings of secrets and published ports, as JSON.
ALTER TABLE sandboxes ADD COLUMN network TEXT NOT NULL DEFAULT '';
ALTER TABLE sandboxes ADD COLUMN bindings TEXT NOT NULL DEFAULT '';
ALTER TABLE sandboxes ADD COLUMN ports TEXT NOT NULL DEFAULT '';
ALTER TABLE snapshots ADD COLUMN network TEXT NOT NULL DEFAULT '';
ALTER TABLE snapshots ADD COLUMN bindings TEXT NOT NULL DEFAULT '';

-- A deleted secret stays as a row without its value, so that its stand-ins are
-- still known and refused.
CREATE TABLE secrets (
    id           TEXT PRIMARY KEY,
    epoch        BIGINT NOT NULL,
    name         TEXT NOT NULL,
    provider     TEXT NOT NULL,
    auth         TEXT NOT NULL,
    hosts        TEXT NOT NULL,
    sealed       BLOB,
    created_at   BIGINT NOT NULL,
    updated_at   BIGINT NOT NULL,
    last_used_at BIGINT,
    deleted_at   BIGINT
);
CREATE UNIQUE INDEX secrets_by_name ON secrets (name) WHERE deleted_at IS NULL;

-- The network log. Its rows with a secret_id are also the audit log, and outlive
-- their sandbox.
CREATE TABLE events (
    id              INTEGER PRIMARY KEY AUTOINCREMENT,
    sandbox_id      TEXT NOT NULL,
    kind            TEXT NOT NULL,
    at              BIGINT NOT NULL,
    host            TEXT NOT NULL,
    flow            BIGINT NOT NULL,
    dst_ip          TEXT NOT NULL,
    dst_port        INTEGER NOT NULL,
    verdict         TEXT NOT NULL,
    match_rule      TEXT NOT NULL,
    reason          TEXT NOT NULL,
    bytes_sent      BIGINT NOT NULL,
    bytes_recv      BIGINT NOT NULL,
    method          TEXT NOT NULL,
    path            TEXT NOT NULL,
    secret_id       TEXT NOT NULL,
    status          INTEGER NOT NULL,
    upstream_status INTEGER NOT NULL,
    latency_ns      BIGINT NOT NULL,
    error_code      TEXT NOT NULL
);
CREATE INDEX events_by_sandbox ON events (sandbox_id, id, kind);
CREATE INDEX events_by_secret ON events (secret_id, id) WHERE secret_id <> '';
CREATE UNIQUE INDEX events_by_flow ON events (sandbox_id, flow) WHERE flow <> 0;
