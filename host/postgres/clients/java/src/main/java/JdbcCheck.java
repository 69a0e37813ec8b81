import com.zaxxer.hikari.HikariConfig;
import com.zaxxer.hikari.HikariDataSource;
import java.math.BigDecimal;
import java.sql.BatchUpdateException;
import java.sql.Connection;
import java.sql.SQLException;
import java.sql.Statement;
import java.sql.Timestamp;
import java.time.LocalDate;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Objects;
import java.util.UUID;

/** JDBC through HikariCP: values, batches, generated keys and fetching in parts. */
public class JdbcCheck {
    public static void main(String[] args) throws SQLException {
        try (var pool = pool(); var db = pool.getConnection()) {
            values(db);
            batches(db);
            generatedKeys(db);
            fetchSize(db);
        }
    }

    static HikariDataSource pool() {
        var config = new HikariConfig();
        config.setJdbcUrl(System.getenv("JDBC_URL"));
        return new HikariDataSource(config);
    }

    static void same(Object got, Object want) {
        if (!Objects.deepEquals(got, want)) {
            throw new AssertionError("got " + got + ", want " + want);
        }
    }

    static long count(Connection db, String table) throws SQLException {
        try (var statement = db.createStatement(); var rows = statement.executeQuery("select count(*) from " + table)) {
            rows.next();
            return rows.getLong(1);
        }
    }

    static void run(Connection db, String text) throws SQLException {
        try (var statement = db.createStatement()) {
            statement.execute(text);
        }
    }

    /** The driver changes to a named statement and binary values on the fifth use. */
    private static void values(Connection db) throws SQLException {
        run(db, "create table jdbc_kinds (id int primary key, a bigint, b numeric(12,2), c varchar(9), d boolean,"
                + " e double precision, f bytea, g date, h timestamptz, i timestamp, j uuid)");
        var moment = Timestamp.valueOf("2024-02-29 12:00:00.123456");
        var day = java.sql.Date.valueOf(LocalDate.of(2024, 2, 29));
        for (int id = 0; id < 8; id++) {
            Object[] row = {id, 1L << 40, new BigDecimal("-12.50"), "Zoë", true, 0.1, new byte[] {0, -1}, day, moment,
                moment, new UUID(1, 2)};
            try (var insert = db.prepareStatement("insert into jdbc_kinds values (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)");
                    var select = db.prepareStatement("select * from jdbc_kinds where id = ?")) {
                for (int at = 0; at < row.length; at++) {
                    insert.setObject(at + 1, row[at]);
                }
                same(insert.executeUpdate(), 1);
                select.setInt(1, id);
                var rows = select.executeQuery();
                rows.next();
                for (int at = 0; at < row.length; at++) {
                    same(rows.getObject(at + 1), row[at]);
                }
            }
        }
    }

    private static void batches(Connection db) throws SQLException {
        run(db, "create table jdbc_batch (id int primary key, name text)");
        db.setAutoCommit(false);
        try (var insert = db.prepareStatement("insert into jdbc_batch values (?, ?)")) {
            for (int id = 0; id < 1000; id++) {
                insert.setInt(1, id);
                insert.setString(2, id % 7 == 0 ? null : "n" + id);
                insert.addBatch();
            }
            same(Arrays.stream(insert.executeBatch()).filter(count -> count == 1).count(), 1000L);
            db.commit();
            for (int id : new int[] {2000, 2001, 5}) {
                insert.setInt(1, id);
                insert.addBatch();
            }
            insert.executeBatch();
            throw new AssertionError("a key was inserted twice");
        } catch (BatchUpdateException failure) {
            same(failure.getSQLState(), "23505");
            db.rollback();
        }
        db.setAutoCommit(true);
        same(count(db, "jdbc_batch"), 1000L);
    }

    private static void generatedKeys(Connection db) throws SQLException {
        run(db, "create table jdbc_keys (id bigserial primary key, name text)");
        try (var insert = db.prepareStatement("insert into jdbc_keys (name) values (?)", Statement.RETURN_GENERATED_KEYS)) {
            for (var name : List.of("a", "b", "c")) {
                insert.setString(1, name);
                insert.addBatch();
            }
            insert.executeBatch();
            var names = new ArrayList<String>();
            for (var keys = insert.getGeneratedKeys(); keys.next(); ) {
                names.add(keys.getString("name"));
                same(count(db, "jdbc_keys where id = " + keys.getLong("id")), 1L);
            }
            same(names, List.of("a", "b", "c"));
        }
    }

    /** All of this result would not fit in memory. */
    private static void fetchSize(Connection db) throws SQLException {
        db.setAutoCommit(false);
        try (var select = db.prepareStatement("select n from generate_series(1, 2000000000) n")) {
            select.setFetchSize(1000);
            var rows = select.executeQuery();
            for (long n = 1; n <= 10_500; n++) {
                rows.next();
                same(rows.getLong(1), n);
            }
            same(count(db, "jdbc_keys"), 3L);
        }
        db.commit();
    }
}
