"""One adapter for each library: HiGHS, PIQP, Clarabel and Ipopt."""
