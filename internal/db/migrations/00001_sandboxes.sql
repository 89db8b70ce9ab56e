-- +goose Up
-- Times are microseconds since 1970. A deleted sandbox or snapshot stays as a
-- row without its secrets, for lineage and idempotency keys.
CREATE TABLE sandboxes (
    id                   TEXT PRIMARY KEY,
    name                 TEXT NOT NULL,
    status               TEXT NOT NULL,
    epoch                BIGINT NOT NULL,
    template             TEXT NOT NULL,
    engine               TEXT NOT NULL,
    image                TEXT NOT NULL,
    vcpu                 INTEGER NOT NULL,
    memory_mib           INTEGER NOT NULL,
    disk_mib             INTEGER NOT NULL,
    access_token         TEXT NOT NULL,
    env                  TEXT NOT NULL,
    metadata             TEXT NOT NULL,
    preview_access       TEXT NOT NULL,
    timeout_seconds      INTEGER,
    idle_timeout_seconds INTEGER,
    auto_delete_seconds  INTEGER,
    created_at           BIGINT NOT NULL,
    used_at              BIGINT,
    pause_at             BIGINT,
    paused_at            BIGINT,
    delete_at            BIGINT,
    pause_reason         TEXT NOT NULL,
    last_resume          TEXT NOT NULL,
    last_resume_reason   TEXT NOT NULL,
    error                TEXT NOT NULL,
    sunk                 BOOLEAN NOT NULL,
    family               TEXT NOT NULL,
    source_sandbox_id    TEXT NOT NULL,
    source_snapshot_id   TEXT NOT NULL
);
CREATE INDEX sandboxes_by_age ON sandboxes (created_at);
CREATE INDEX sandboxes_by_name ON sandboxes (name);
CREATE INDEX sandboxes_by_status ON sandboxes (status, sunk, paused_at);
CREATE INDEX sandboxes_to_delete ON sandboxes (delete_at) WHERE delete_at IS NOT NULL;
CREATE INDEX sandboxes_by_family ON sandboxes (family);

-- An index of sandboxes.metadata, for filters.
CREATE TABLE sandbox_metadata (
    sandbox_id TEXT NOT NULL,
    key        TEXT NOT NULL,
    value      TEXT NOT NULL,
    PRIMARY KEY (sandbox_id, key)
);
CREATE INDEX sandbox_metadata_by_value ON sandbox_metadata (key, value);

CREATE TABLE snapshots (
    id                   TEXT PRIMARY KEY,
    sandbox_id           TEXT NOT NULL,
    name                 TEXT NOT NULL,
    status               TEXT NOT NULL,
    epoch                BIGINT NOT NULL,
    has_memory           BOOLEAN NOT NULL,
    idempotency_key      TEXT NOT NULL,
    template             TEXT NOT NULL,
    engine               TEXT NOT NULL,
    image                TEXT NOT NULL,
    vcpu                 INTEGER NOT NULL,
    memory_mib           INTEGER NOT NULL,
    disk_mib             INTEGER NOT NULL,
    env                  TEXT NOT NULL,
    timeout_seconds      INTEGER,
    idle_timeout_seconds INTEGER,
    size_bytes           BIGINT NOT NULL,
    created_at           BIGINT NOT NULL,
    ready_at             BIGINT,
    used_at              BIGINT,
    error                TEXT NOT NULL,
    sunk                 BOOLEAN NOT NULL,
    family               TEXT NOT NULL
);
CREATE INDEX snapshots_by_sandbox ON snapshots (sandbox_id, created_at);
CREATE INDEX snapshots_by_status ON snapshots (status, sunk, used_at);
CREATE INDEX snapshots_by_family ON snapshots (family);
CREATE UNIQUE INDEX snapshots_by_key ON snapshots (sandbox_id, idempotency_key) WHERE idempotency_key <> '';
