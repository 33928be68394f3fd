-- `floor(n ^ random())` picks from 1 to n as `Ids::Skewed` does. The seed gives both sites the same rows.
SELECT setseed(0.5);

INSERT INTO users (name) SELECT 'User' || n FROM generate_series(1, :users) n;

INSERT INTO follows
SELECT 1 + n % :users, floor(:users ^ random()) FROM generate_series(1, 20 * :users) n
ON CONFLICT DO NOTHING;

INSERT INTO articles (author_id, title, body)
SELECT 1 + floor(:users * random()), 'On ' || md5(n::text), repeat(md5(n::text), 40)
FROM generate_series(1, :articles) n;

INSERT INTO favourites
SELECT 1 + n % :users, 1 + floor(:articles * random()) FROM generate_series(1, 5 * :articles) n
ON CONFLICT DO NOTHING;

UPDATE articles SET favourites = (SELECT count(*) FROM favourites WHERE article_id = id);

INSERT INTO comments (article_id, author_id, body)
SELECT 1 + floor(:articles * random()), floor(:users ^ random()), repeat(md5(n::text), 4)
FROM generate_series(1, 5 * :articles) n;
