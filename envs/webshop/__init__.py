"""WebShop: finding and buying the product that a request describes."""
