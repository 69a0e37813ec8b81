// node-postgres, which sends every parameter as text of no stated type.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import pg from "pg";

const pool = new pg.Pool({ connectionString: process.env.DATABASE_URL });
after(() => pool.end());

test("parameters take their types from their use", async () => {
  await pool.query(`create table node_kinds (id int primary key, big bigint, price numeric(6,2), name text, ok boolean,
    data bytea, at timestamptz)`);
  const [data, at] = [Buffer.from([0, 92, 255]), new Date("2024-02-29T12:00:00.123Z")];
  const row = { id: 1, big: "9007199254740993", price: "1.50", name: "Zoë'; --", ok: true, data, at };
  await pool.query("insert into node_kinds values ($1, $2, $3, $4, $5, $6, $7)", Object.values(row));
  assert.deepEqual((await pool.query("select * from node_kinds where id = any($1)", [[1, 2]])).rows, [row]);
  for (const id of [1, 2]) {
    const { rowCount } = await pool.query({ name: "by id", text: "select 1 from node_kinds where id = $1", values: [id] });
    assert.equal(rowCount, 2 - id);
  }
});

test("a transaction commits or rolls back", async () => {
  await pool.query("create table node_accounts (id int primary key, balance int)");
  const db = await pool.connect();
  try {
    await db.query("BEGIN");
    await db.query("insert into node_accounts values ($1, $3), ($2, $3)", [1, 2, 10]);
    await db.query("COMMIT");
    await db.query("BEGIN");
    assert.equal((await db.query("update node_accounts set balance = balance - $1", [5])).rowCount, 2);
    await assert.rejects(db.query("insert into node_accounts values ($1, 0)", [1]), { code: "23505" });
    await assert.rejects(db.query("select 1"), { code: "25P02" });
    await db.query("ROLLBACK");
    assert.deepEqual((await db.query("select balance from node_accounts")).rows, [{ balance: 10 }, { balance: 10 }]);
  } finally {
    db.release();
  }
});
