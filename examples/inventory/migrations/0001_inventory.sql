-- Written by the warehouse's own system, which knows nothing of the cache.
CREATE TABLE stock (
    id      bigint PRIMARY KEY,
    on_hand bigint NOT NULL
);

-- Written by this service alone.
CREATE TABLE reservations (
    id       bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    stock_id bigint NOT NULL REFERENCES stock,
    quantity bigint NOT NULL CHECK (quantity > 0)
);

CREATE INDEX ON reservations (stock_id);

INSERT INTO stock VALUES (1, 10), (2, 25);
