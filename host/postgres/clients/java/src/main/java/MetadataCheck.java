import java.sql.DriverManager;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.List;
import java.util.StringJoiner;

/** What JDBC can learn of tables, keys and types. What is expected is what PostgreSQL 15 gives. */
public class MetadataCheck {
    public static void main(String[] args) throws SQLException {
        try (var db = DriverManager.getConnection(System.getenv("JDBC_URL")); var statement = db.createStatement()) {
            statement.execute("create table clubs (id serial primary key, name varchar(20) not null)");
            statement.execute("create table club_fees (n smallint, club integer references clubs,"
                    + " fee numeric(8,2) default 2.50, primary key (club, n))");
            statement.execute("create index club_fees_fee on club_fees (fee desc)");
            statement.execute("create view club_names as select name from clubs");
            var about = db.getMetaData();

            expect(about.getTables(null, "public", "club%", new String[] {"TABLE", "VIEW"}), "TABLE_NAME TABLE_TYPE",
                    "club_fees TABLE", "clubs TABLE", "club_names VIEW");
            expect(about.getColumns(null, null, "clubs", null), "COLUMN_NAME TYPE_NAME COLUMN_SIZE IS_AUTOINCREMENT",
                    "id serial 10 YES", "name varchar 20 NO");
            expect(about.getColumns(null, null, "club_fees", "%"), "TYPE_NAME DECIMAL_DIGITS IS_NULLABLE COLUMN_DEF",
                    "int2 0 NO null", "int4 0 NO null", "numeric 2 YES 2.50");
            expect(about.getPrimaryKeys(null, null, "club_fees"), "COLUMN_NAME KEY_SEQ PK_NAME",
                    "club 1 club_fees_pkey", "n 2 club_fees_pkey");
            var reference = "FKTABLE_NAME FKCOLUMN_NAME PKTABLE_NAME PKCOLUMN_NAME PK_NAME";
            expect(about.getImportedKeys(null, null, "club_fees"), reference, "club_fees club clubs id clubs_pkey");
            expect(about.getExportedKeys(null, null, "clubs"), reference, "club_fees club clubs id clubs_pkey");
            expect(about.getIndexInfo(null, null, "club_fees", false, true), "INDEX_NAME COLUMN_NAME ASC_OR_DESC",
                    "club_fees_pkey club A", "club_fees_pkey n A", "club_fees_fee fee D");
            expect(about.getBestRowIdentifier(null, null, "clubs", 0, false), "COLUMN_NAME", "id");
            expect(about.getSchemas(null, "pub%"), "TABLE_SCHEM", "public");
            JdbcCheck.same(rows(about.getCatalogs(), "TABLE_CAT").contains(db.getCatalog()), true);
            JdbcCheck.same(rows(about.getTypeInfo(), "TYPE_NAME DATA_TYPE").contains("_interval 2003"), true);
            JdbcCheck.same(about.getSQLKeywords().contains("ilike"), true);

            var result = statement.executeQuery("select id, name, array[interval '1 day'] from clubs").getMetaData();
            JdbcCheck.same(List.of(result.isAutoIncrement(1), result.getTableName(1), result.getPrecision(2),
                    result.isNullable(2), result.getColumnTypeName(3)), List.of(true, "clubs", 20, 0, "_interval"));
            statement.execute("drop view club_names");
            statement.execute("drop table club_fees, clubs");
        }
    }

    static void expect(ResultSet found, String columns, String... wanted) throws SQLException {
        JdbcCheck.same(rows(found, columns), List.of(wanted));
    }

    static List<String> rows(ResultSet found, String columns) throws SQLException {
        var rows = new ArrayList<String>();
        while (found.next()) {
            var row = new StringJoiner(" ");
            for (var column : columns.split(" ")) {
                row.add(found.getString(column));
            }
            rows.add(row.toString());
        }
        return rows;
    }
}
