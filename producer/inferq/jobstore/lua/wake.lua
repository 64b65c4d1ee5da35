wake(a.bell)
return 1
