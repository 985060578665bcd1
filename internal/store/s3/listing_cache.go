package s3

import (
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/moeckpt/moeckpt/internal/store"
)

// A listing is what the server listed of a path and of what lies below it.
type listing struct {
	root string
	// whole says that no page was left out, so a name that it lacks does not exist.
	whole   bool
	tree    store.Tree
	objects map[string]object
	made    time.Time
}

func (l *listing) covers(path string) bool { return l.whole && strings.HasPrefix(path+"/", l.root+"/") }

// listingCache spares a request for each of the many names that are looked for when a checkpoint is opened.
// It is emptied by each write, and by sink.State, with which every command begins.
type listingCache struct {
	mu       sync.Mutex
	listings []*listing
}

const listingLife = 10 * time.Second

func (c *listingCache) keep(fresh *listing) {
	c.mu.Lock()
	defer c.mu.Unlock()
	fresh.made = time.Now()
	c.listings = append(slices.DeleteFunc(c.listings, func(l *listing) bool { return time.Since(l.made) > listingLife }), fresh)
}

// covering returns a listing that knows of a path, or nil. None does of a staging, which other processes change.
func (c *listingCache) covering(path string) *listing {
	if strings.Contains(path, "/"+store.InsideStaging) {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, l := range slices.Backward(c.listings) {
		if time.Since(l.made) <= listingLife && (l.covers(path) || l.objects[path].etag != "") {
			return l
		}
	}
	return nil
}

func (c *listingCache) forget() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.listings = nil
}
