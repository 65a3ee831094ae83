# IXI: healthy adults from three London hospitals.
format: 1
sites:
  Guys: [Guy's Hospital]
  HH: [Hammersmith, Hammersmith Hospital]
  IOP: [Institute of Psychiatry]
values:
  sex:
    F: [female]
    M: [male]
