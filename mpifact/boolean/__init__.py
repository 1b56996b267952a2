"""Boolean CP factorization: DBTF (Park, Oh and Kang, ICDE 2017)."""
