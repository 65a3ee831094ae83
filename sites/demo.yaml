# The simulated cohort that `medkdu demo` writes.
format: 1
sites: [north, east, south, west]
values:
  diagnosis:
    control: []
    patient: []
