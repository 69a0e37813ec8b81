import os

import psycopg

with psycopg.connect(os.environ["DATABASE_URL"]) as db:
    for (note,) in db.execute("insert into notes (body) values (%s) returning id", ["from Python"]):
        print("added note", note)
