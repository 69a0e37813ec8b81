import pg from "pg";

const pool = new pg.Pool({ connectionString: process.env.DATABASE_URL });
const { rows } = await pool.query("insert into notes (body) values ($1) returning id", ["from Node"]);
console.log("added note", rows[0].id);
await pool.end();
