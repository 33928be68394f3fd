INSERT INTO products (name, category, cents)
SELECT 'product ' || n, (ARRAY['kitchen', 'garden', 'office'])[n % 3 + 1], 1000 + n
FROM generate_series(1, 100) AS n;
