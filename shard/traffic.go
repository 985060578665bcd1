package shard

import (
	"iter"
	"math"
	"slices"
	"sync/atomic"
)

// severalFiles takes the place of a file's index for work that writes to more than one.
const severalFiles = -1

// traffic counts, for each of a plan's files, the movers that write to it or are about to. Writes to one
// file take a lock, so a mover that has a choice goes where the fewest are.
type traffic []atomic.Int32

// quietestFirst yields each item once, always one whose file has the fewest writers, and counts the caller as
// one more while it has the item. Consecutive items of one file keep their order. The slice is overwritten.
func quietestFirst[T any](t traffic, items []T, file func(T) int32) iter.Seq[T] {
	return func(yield func(T) bool) {
		for goOn := true; goOn && len(items) > 0; {
			i := quietest(t, items, file)
			item, to := items[i], file(items[i])
			items = slices.Delete(items, i, i+1)
			t.add(to, 1)
			goOn = yield(item)
			t.add(to, -1)
		}
	}
}

// quietest returns the index of the next item. It stops looking at an item that writes to several files, so that
// no later write to one of those overtakes it.
func quietest[T any](t traffic, items []T, file func(T) int32) (best int) {
	least, previous := int32(math.MaxInt32), int32(severalFiles)
	for i := 0; i < len(items) && least > 0 && file(items[i]) != severalFiles; i++ {
		own := file(items[i])
		if movers := t[own].Load(); own != previous && movers < least {
			best, least = i, movers
		}
		previous = own
	}
	return best
}

func (t traffic) add(file, movers int32) {
	if file != severalFiles {
		t[file].Add(movers)
	}
}
