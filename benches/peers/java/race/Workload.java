package race;

import java.util.Comparator;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.stream.LongStream;

/** The rows of host/workload, with money in cents, and the right answers, computed without a grid. */
public final class Workload {
    public static final int NODES = 3;
    public static final int PARTITIONS = 32;
    public static final int INVOICES_EACH = 3;

    /** A row of `countries` or `genres`. */
    public record Named(String code, String name) {}

    /** A line of the four-table report. */
    public record StarLine(String country, String genre, long cents) {}

    public static final List<Named> COUNTRIES = named("""
            US United States,CA Canada,MX Mexico,GB United Kingdom,DE Germany,FR France,ES Spain,IT Italy,\
            NL Netherlands,PL Poland,SE Sweden,NO Norway,FI Finland,DK Denmark,AT Austria,CH Switzerland,IE Ireland,\
            PT Portugal,BR Brazil,AR Argentina,CL Chile,JP Japan,KR Korea,CN China,IN India,AU Australia,\
            NZ New Zealand,ZA South Africa,EG Egypt,IL Israel""");
    public static final List<Named> GENRES = named("""
            ROCK Rock,POP Pop,JAZZ Jazz,CLASS Classical,HIP Hip-Hop,COUN Country,ELEC Electronic,METL Metal,\
            FOLK Folk,RNB R&B""");

    private static final List<String> HOMES =
            List.of("USA", "Canada", "UK", "Germany", "France", "Japan", "Brazil", "India");
    private static final List<String> MEDIA_TYPES = List.of("MP3", "AAC", "FLAC", "WAV", "STRM");

    private Workload() {}

    public static Customer customer(long id) {
        return new Customer("Customer-" + id, pick(HOMES, id), pick(COUNTRIES, id).code());
    }

    /** What a timed put writes. */
    public static Customer renamed(long id) {
        return new Customer("Renamed-" + id, "India", "IN");
    }

    public static long invoiceId(long customer, int seq) {
        return 10 * customer + seq;
    }

    public static String description(long customer, int seq) {
        return "Invoice " + invoiceId(customer, seq);
    }

    public static long cents(long customer, int seq) {
        return 100L * (10 + new Random(31 * customer + seq).nextInt(990));
    }

    public static Named genre(long customer, int seq) {
        return pick(GENRES, 7 * customer + seq);
    }

    public static String mediaType(long customer, int seq) {
        return pick(MEDIA_TYPES, 3 * customer + seq);
    }

    static Summary summary(long id) {
        return new Summary("Customer-" + id, pick(HOMES, id), INVOICES_EACH, revenue(id));
    }

    static List<Totals.Revenue> topTen(long customers) {
        return LongStream.rangeClosed(1, customers).mapToObj(id -> new Totals.Revenue(id, revenue(id)))
                .sorted(Totals.LARGEST_FIRST).limit(10).toList();
    }

    static List<StarLine> starReport(long customers) {
        Map<List<String>, Long> totals = new HashMap<>();
        for (long id = 1; id <= customers; id++) {
            for (int seq = 1; seq <= INVOICES_EACH; seq++) {
                totals.merge(List.of(pick(COUNTRIES, id).name(), genre(id, seq).name()), cents(id, seq), Long::sum);
            }
        }
        Comparator<StarLine> order = Comparator.comparingLong(StarLine::cents).reversed()
                .thenComparing(StarLine::country).thenComparing(StarLine::genre);
        return totals.entrySet().stream()
                .map(total -> new StarLine(total.getKey().get(0), total.getKey().get(1), total.getValue()))
                .sorted(order).limit(10).toList();
    }

    private static long revenue(long customer) {
        long cents = 0;
        for (int seq = 1; seq <= INVOICES_EACH; seq++) {
            cents += cents(customer, seq);
        }
        return cents;
    }

    private static <T> T pick(List<T> choices, long number) {
        return choices.get((int) (number % choices.size()));
    }

    private static List<Named> named(String list) {
        return List.of(list.split(",")).stream()
                .map(entry -> entry.split(" ", 2)).map(parts -> new Named(parts[0], parts[1])).toList();
    }
}
