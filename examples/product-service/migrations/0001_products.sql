CREATE TABLE products (
    id       bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name     text   NOT NULL,
    category text   NOT NULL,
    cents    bigint NOT NULL CHECK (cents >= 0),
    -- Every UPDATE adds one, which lets the cache refuse an older row.
    version  bigint NOT NULL DEFAULT 1
);

CREATE INDEX ON products (category, cents, id);
