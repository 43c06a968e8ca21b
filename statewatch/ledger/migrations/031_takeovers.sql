-- The orphan that a sidecar claimed last. If that run is orphaned again, it may have been what
-- killed the sidecar, and the next one ends it without loading it.
alter table statewatch.sidecars add taking_over text collate "C";
