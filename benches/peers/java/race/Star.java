package race;

/** The four-table report in SQL that both peers take. */
public final class Star {
    /** As a user would write it. */
    public static final String PLAIN = """
            select co.name as country, g.name as genre, sum(i.cents) as revenue
            from invoices i join customers c on i.customerId = c.id
            join countries co on c.countryCode = co.code join genres g on i.genreCode = g.code
            group by co.name, g.name order by revenue desc, country, genre limit 10""";

    /** Totals by code first, so that only the totals look up their names. */
    public static final String TOTALS_FIRST = """
            select co.name as country, g.name as genre, t.revenue
            from (select c.countryCode, i.genreCode, sum(i.cents) as revenue
                  from invoices i join customers c on i.customerId = c.id group by c.countryCode, i.genreCode) t
            join countries co on t.countryCode = co.code join genres g on t.genreCode = g.code
            order by revenue desc, country, genre limit 10""";

    private Star() {}
}
