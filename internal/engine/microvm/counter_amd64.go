package microvm

func readCounter() int64
