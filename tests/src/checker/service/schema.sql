CREATE SEQUENCE next_version START 2;

-- Outlives the deletion of a row, and is the lock that orders its writers.
CREATE TABLE versions (id int PRIMARY KEY, version bigint NOT NULL);

-- A draft is a row as no transaction ever commits it.
CREATE TABLE items (
    id int PRIMARY KEY,
    shelf int NOT NULL,
    version bigint NOT NULL,
    draft boolean NOT NULL
);
ALTER TABLE items REPLICA IDENTITY FULL;

CREATE FUNCTION write_item(item int, on_shelf int, change text) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    written bigint;
BEGIN
    PERFORM FROM versions WHERE id = item FOR UPDATE;
    written := nextval('next_version');
    UPDATE versions SET version = written WHERE id = item;
    IF change = 'Delete' THEN
        DELETE FROM items WHERE id = item;
    ELSE
        INSERT INTO items VALUES (item, on_shelf, written, change = 'Draft')
        ON CONFLICT (id) DO UPDATE SET version = excluded.version, draft = excluded.draft;
    END IF;
    RETURN written;
END $$;
