import java.sql.DriverManager;

/** A deployed job, run through JDBC. The driver changes to a named statement on the fifth use. */
public class CallCheck {
    public static void main(String[] args) throws Exception {
        var deploy = new ProcessBuilder(System.getenv("WASMGRID"), "job", "deploy", "credit", "--name", "pay");
        JdbcCheck.same(deploy.redirectErrorStream(true).start().waitFor(), 0);
        try (var db = DriverManager.getConnection(System.getenv("JDBC_URL"));
                var call = db.prepareStatement("CALL pay.credit('accounts', affinity_key => ?, args => ?)")) {
            JdbcCheck.run(db, "create table accounts (id bigint primary key, balance numeric(12,2))");
            JdbcCheck.run(db, "insert into accounts values (47, 0)");
            for (int calls = 1; calls <= 8; calls++) {
                call.setLong(1, 47);
                call.setString(2, "\"1.00\"");
                try (var rows = call.executeQuery()) {
                    rows.next();
                    JdbcCheck.same(rows.getString("result"), "\"" + calls + ".00\"");
                }
            }
            JdbcCheck.run(db, "drop table accounts");
        }
    }
}
