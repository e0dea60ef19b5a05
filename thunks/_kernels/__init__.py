"""Every way of computing a product, a solve or a factorization."""
