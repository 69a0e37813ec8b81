import java.sql.DriverManager;
import java.sql.SQLException;

public class Example {
    public static void main(String[] args) throws SQLException {
        try (var db = DriverManager.getConnection(System.getenv("JDBC_URL"));
                var insert = db.prepareStatement("insert into notes (body) values (?) returning id")) {
            insert.setString(1, "from Java");
            var rows = insert.executeQuery();
            rows.next();
            System.out.println("added note " + rows.getLong("id"));
        }
    }
}
