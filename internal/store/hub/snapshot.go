package hub

import (
	"cmp"
	"fmt"
	"io/fs"
	"net/url"
	"regexp"

	"github.com/moeckpt/moeckpt/internal/store"
)

// maxPages bounds a listing, of which the Hub sends 1,000 entries a page.
const maxPages = 1000

// A snapshot is the listing of one commit.
type snapshot struct {
	repository, commit string
	tree               store.Tree
	files              map[string]*file
}

// snapshotOf returns the commit that a path means now, and the path's name in it.
func (s *Store) snapshotOf(path string) (_ *snapshot, name string, _ error) {
	at, err := parse(path)
	if err != nil {
		return nil, "", err
	}
	c, err := newClient(path)
	if err != nil {
		return nil, "", err
	}
	api := c.endpoint.String() + "/api/models/" + at.repository
	if !commitPattern.MatchString(at.revision) {
		var info struct{ SHA string }
		if _, err := s.getJSON(c, api+"/revision/"+url.PathEscape(at.revision), &info); err != nil {
			return nil, "", err
		} else if at.revision = info.SHA; !commitPattern.MatchString(info.SHA) {
			return nil, "", fmt.Errorf("%s: %s names no commit; is HF_ENDPOINT a Hub?", path, c.endpoint.Host)
		}
	}
	address := api + "/tree/" + at.revision + "?recursive=true"
	known, found := s.snapshots.Load(address)
	if !found {
		listed := &snapshot{at.repository, at.revision, store.Tree{}, map[string]*file{}}
		if err := s.list(c, address, listed); err != nil {
			return nil, "", err
		}
		known, _ = s.snapshots.LoadOrStore(address, listed)
	}
	return known.(*snapshot), at.name, nil
}

type treeEntry struct {
	Type, Path, OID string
	Size            int64
	LFS             struct{ OID string }
}

func (s *Store) list(c *client, address string, into *snapshot) (err error) {
	for pages := 0; address != ""; pages++ {
		if pages == maxPages {
			return fmt.Errorf("%s: its listing has more than %d pages", c.path, maxPages)
		}
		var entries []treeEntry
		if address, err = s.getJSON(c, address, &entries); err != nil {
			return err
		}
		for _, entry := range entries {
			if err := into.add(entry); err != nil {
				return fmt.Errorf("%s: %w", c.path, err)
			}
		}
	}
	return nil
}

var idPattern = regexp.MustCompile(`^[0-9a-f]{40,64}$`)

// add checks an entry, since its name and its id become paths in the cache.
func (s *snapshot) add(entry treeEntry) error {
	if entry.Type != "file" {
		return nil
	}
	id := cmp.Or(entry.LFS.OID, entry.OID)
	if !fs.ValidPath(entry.Path) || entry.Path == "." || len(entry.Path) > 4096 || entry.Size < 0 {
		return fmt.Errorf("the Hub lists a file %.200q of %d bytes, which cannot be", entry.Path, entry.Size)
	} else if !idPattern.MatchString(id) {
		id = "" // The Hub hides it from those who have no access.
	}
	s.tree.Add(entry.Path, entry.Size)
	s.files[entry.Path] = &file{snapshot: s, name: entry.Path, id: id, size: entry.Size}
	return nil
}
