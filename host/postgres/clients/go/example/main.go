package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/jackc/pgx/v5"
)

func main() {
	ctx := context.Background()
	db, err := pgx.Connect(ctx, os.Getenv("DATABASE_URL"))
	if err != nil {
		log.Fatal(err)
	}
	defer db.Close(ctx)

	var id int64
	err = db.QueryRow(ctx, "insert into notes (body) values ($1) returning id", "from Go").Scan(&id)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("added note", id)
}
