package race;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.HashSet;
import java.util.Map;
import java.util.Set;

/** Which variants of each work enter: all of them, until some are known to win. */
final class Winners {
    private final Map<String, Set<String>> variants = new HashMap<>();

    /** Starts from the file that the property `race.winners` names, if it names one. */
    Winners(String driver, String setup) throws IOException {
        String file = System.getProperty("race.winners", "");
        if (file.isEmpty()) {
            return;
        }
        for (String line : Files.readAllLines(Path.of(file))) {
            String[] fields = line.split(" +", 3);
            if (fields[0].equals(driver + "-" + setup)) {
                variants.computeIfAbsent(fields[1], work -> new HashSet<>()).add(fields[2]);
            }
        }
    }

    boolean enters(String work, String variant) {
        return !variants.containsKey(work) || variants.get(work).contains(variant);
    }

    void keepOnly(String work, String variant) {
        variants.put(work, Set.of(variant));
    }

    /** A misspelt or renamed variant must not take a peer out of the race. */
    void checkKnown(String work, Set<String> known) {
        for (String variant : variants.getOrDefault(work, Set.of())) {
            if (!variant.equals("none") && !known.contains(variant)) {
                throw new IllegalStateException(work + " has no variant `" + variant + "`; it has " + known);
            }
        }
    }
}
