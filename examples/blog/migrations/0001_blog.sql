CREATE TABLE users (
    id   bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- ASCII only, so that Postgres and Rust agree on a name's lower case.
    name text COLLATE "C" NOT NULL CHECK (name ~ '^[A-Za-z0-9_-]{1,40}$')
);
CREATE UNIQUE INDEX ON users (lower(name));

CREATE TABLE follows (
    user_id   bigint REFERENCES users,
    author_id bigint REFERENCES users,
    PRIMARY KEY (user_id, author_id)
);

CREATE TABLE articles (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    author_id  bigint NOT NULL REFERENCES users,
    title      text   NOT NULL CHECK (length(title) BETWEEN 1 AND 200),
    body       text   NOT NULL,
    favourites bigint NOT NULL DEFAULT 0
);
CREATE INDEX ON articles (author_id, id);

CREATE TABLE favourites (
    user_id    bigint REFERENCES users,
    article_id bigint REFERENCES articles,
    PRIMARY KEY (user_id, article_id)
);
CREATE INDEX ON favourites (article_id);

CREATE TABLE comments (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    article_id bigint NOT NULL REFERENCES articles ON DELETE CASCADE,
    author_id  bigint NOT NULL REFERENCES users,
    body       text   NOT NULL CHECK (length(body) BETWEEN 1 AND 2000)
);
CREATE INDEX ON comments (article_id, id);
