module tcx

go 1.21
