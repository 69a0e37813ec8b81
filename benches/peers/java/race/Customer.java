package race;

/** A row of `customers`. It is a plain class because the peers store it by reflection. */
public final class Customer {
    public final String name;
    public final String country;
    public final String countryCode;

    public Customer(String name, String country, String countryCode) {
        this.name = name;
        this.country = country;
        this.countryCode = countryCode;
    }

    @Override
    public boolean equals(Object other) {
        return other instanceof Customer that
                && name.equals(that.name) && country.equals(that.country) && countryCode.equals(that.countryCode);
    }

    @Override
    public int hashCode() {
        return name.hashCode();
    }

    @Override
    public String toString() {
        return name + " " + country + " " + countryCode;
    }
}
