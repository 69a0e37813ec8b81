// Checks the port with pgx, which describes each statement and then sends binary values.
package clientchecks

import (
	"errors"
	"os"
	"reflect"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func connect(t *testing.T, options string) *pgx.Conn {
	db := must(pgx.Connect(t.Context(), os.Getenv("DATABASE_URL")+options))
	t.Cleanup(func() { db.PgConn().Conn().Close() })
	return db
}

func same(t *testing.T, got, want any) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func state(err error) string {
	if failure, ok := errors.AsType[*pgconn.PgError](err); ok {
		return failure.Code
	}
	return "none"
}

func TestParameters(t *testing.T) {
	type item struct {
		ID    int32
		Name  string
		Price float64
		Data  []byte
		At    time.Time
		Note  *string
	}
	ctx, db := t.Context(), connect(t, "")
	must(db.Exec(ctx, `create table go_items (id int primary key, name text, price numeric(6,2), data bytea,
		at timestamptz, note text)`))
	want := item{1, "Zoë", 1.25, []byte{0, 255}, time.UnixMicro(1709208000123456), nil}
	must(db.Exec(ctx, "insert into go_items values ($1, $2, $3, $4, $5, $6)",
		want.ID, want.Name, want.Price, want.Data, want.At, want.Note))
	rows := must(db.Query(ctx, "select * from go_items where id = any($1) limit $2", []int32{1, 2}, 5))
	same(t, must(pgx.CollectRows(rows, pgx.RowToStructByPos[item])), []item{want})
}

func TestTransactionsBatchesAndCopy(t *testing.T) {
	ctx, db := t.Context(), connect(t, "")
	must(db.Exec(ctx, "create table go_counts (id bigint primary key)"))
	insert := func(ids ...int) error {
		return pgx.BeginFunc(ctx, db, func(tx pgx.Tx) error {
			var batch pgx.Batch
			for _, id := range ids {
				batch.Queue("insert into go_counts values ($1)", id)
			}
			return tx.SendBatch(ctx, &batch).Close()
		})
	}
	same(t, insert(1, 2, 3), nil)
	same(t, state(insert(4, 5, 1)), "23505")
	copied := must(db.CopyFrom(ctx, pgx.Identifier{"go_counts"}, []string{"id"}, pgx.CopyFromRows([][]any{{8}, {9}})))
	same(t, copied, int64(2))
	rows := must(db.Query(ctx, "select id from go_counts order by id"))
	same(t, must(pgx.CollectRows(rows, pgx.RowTo[int])), []int{1, 2, 3, 8, 9})
}

func TestDirectTLSAndNewerProtocol(t *testing.T) {
	same(t, connect(t, "&sslnegotiation=direct&max_protocol_version=3.2").Ping(t.Context()), nil)
}
