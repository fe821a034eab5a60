-- A tuning store in version 1 of the schema. Every release must read it, so never change it.
PRAGMA application_id = 1685021539;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE measurements (
        region INTEGER NOT NULL REFERENCES regions, arch TEXT NOT NULL, device TEXT NOT NULL,
        sizes TEXT NOT NULL, baseline TEXT NOT NULL, schedule TEXT NOT NULL, ratio REAL, failure TEXT);
INSERT INTO "measurements" VALUES(1,'x86-64-v3','a test''s chip','[]','{"recipe":"panels","parameters":{"block_rows":5,"block_vectors":2,"rows":5,"panels":4,"depth":48,"rows_outer":true}}','{"recipe":"panels","parameters":{"block_rows":5,"block_vectors":2,"rows":7,"panels":4,"depth":48,"rows_outer":true}}',0.8,NULL);
CREATE TABLE regions (
        id INTEGER PRIMARY KEY, text TEXT NOT NULL UNIQUE, ir_version INTEGER NOT NULL,
        hash TEXT NOT NULL, features TEXT NOT NULL, hash_version INTEGER NOT NULL);
INSERT INTO "regions" VALUES(1,'p0 = memory(f32[1920])
p1 = constant(f32[3072])
p2 = memory(f32[2560])
with region():
    local_0 = local(f32[40, 64])
    for i0, i1, r0 in grid(40, 64, 48):
        local_0[i0, i1] = sum(p0[i0 * 48 + r0] * p1[i1 + r0 * 64], over=[r0])
    for i0, i1 in grid(40, 64):
        p2[i0 * 64 + i1] = maximum(local_0[i0, i1], f32(0.0))
',1,'39d5f64c3a7136fc','{"family":"contraction f32 elements 0 ranges","vector":[0.0,5.321928094887363,6.0,5.584962500721156,0.0,0.0,1.5195779698029714,1.0]}',1);
CREATE TABLE results (
        region INTEGER NOT NULL REFERENCES regions, arch TEXT NOT NULL, device TEXT NOT NULL,
        sizes TEXT NOT NULL, schedule TEXT, gain REAL NOT NULL, standing INTEGER NOT NULL,
        UNIQUE (arch, device, region, sizes));
INSERT INTO "results" VALUES(1,'x86-64-v3','a test''s chip','[]','{"recipe":"panels","parameters":{"block_rows":5,"block_vectors":2,"rows":7,"panels":4,"depth":48,"rows_outer":true}}',1.25,2);
CREATE TABLE races (rehearsal TEXT NOT NULL, entrants TEXT NOT NULL);
INSERT INTO "races" VALUES('a rehearsal','[{"changes":{"0":{"recipe":"panels","parameters":{"rows":7}}},"ratio":0.8}]');
CREATE INDEX races_by_rehearsal ON races (rehearsal);
CREATE INDEX regions_by_hash ON regions (hash);
CREATE INDEX measurements_by_region ON measurements (region);
COMMIT;
