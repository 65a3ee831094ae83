"""3D brain MRI.

`layouts` finds each row's files, `volumes` reads them, `steps` preprocesses them and `transforms` augments them.
"""
