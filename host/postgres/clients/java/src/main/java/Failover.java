import java.sql.SQLException;
import java.time.Instant;

/** Kills the node that a pool is connected to, and goes on through the URL's other hosts. */
public class Failover {
    public static void main(String[] args) throws SQLException, InterruptedException {
        try (var pool = JdbcCheck.pool()) {
            try (var db = pool.getConnection()) {
                JdbcCheck.run(db, "create table jdbc_failover (id int primary key)");
                JdbcCheck.run(db, "insert into jdbc_failover select generate_series(1, 100)");
            }
            ProcessHandle.of(Long.parseLong(System.getenv("FIRST_NODE_PID"))).orElseThrow().destroyForcibly();
            var deadline = Instant.now().plusSeconds(120);
            for (int id = 101; id <= 120; ) {
                try (var db = pool.getConnection()) {
                    JdbcCheck.run(db, "insert into jdbc_failover values (" + id + ") on conflict do nothing");
                    id++;
                } catch (SQLException failure) {
                    if (Instant.now().isAfter(deadline)) {
                        throw failure;
                    }
                    Thread.sleep(100);
                }
            }
            try (var db = pool.getConnection()) {
                JdbcCheck.same(JdbcCheck.count(db, "jdbc_failover"), 120L);
            }
        }
    }
}
