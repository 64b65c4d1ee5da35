ring(a.bell)
return 1
