package race;

/** The answer to an affinity call. It is a plain class because the peers send it by reflection. */
public final class Summary {
    public final String name;
    public final String country;
    public final int invoices;
    public final long cents;

    public Summary(String name, String country, int invoices, long cents) {
        this.name = name;
        this.country = country;
        this.invoices = invoices;
        this.cents = cents;
    }

    @Override
    public boolean equals(Object other) {
        return other instanceof Summary that
                && name.equals(that.name) && country.equals(that.country)
                && invoices == that.invoices && cents == that.cents;
    }

    @Override
    public int hashCode() {
        return name.hashCode();
    }

    @Override
    public String toString() {
        return name + " " + country + " " + invoices + " " + cents;
    }
}
