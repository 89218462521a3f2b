# Every kernel file, with its targets. Between equal estimates the earlier line wins.
set(portable 80 90a 100f 110f 120f)

# Hopper

# Any GPU

# Quantizers and routers

# The CPU's matrix products

blockscale_write_kernel_table()
