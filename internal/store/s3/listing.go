package s3

import (
	"errors"
	"io/fs"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/aws/aws-sdk-go-v2/aws"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"

	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/store/web"
)

// A query says what to list.
type query struct {
	prefix, after string
	// deep lists all keys, and not only those up to the next slash.
	deep bool
	// most, if set, is the size of the only page that is wanted.
	most int32
}

// below returns the prefix of the keys in a directory.
func below(dir string) string {
	if _, key := split(dir); key != "" {
		return key + "/"
	}
	return ""
}

// list lists keys of a path's bucket, and reports whether there are more. A key that ends in a slash,
// as consoles make them, is a directory.
func (s *Store) list(path string, q query) (found []object, more bool, err error) {
	in := sdk.ListObjectsV2Input{Prefix: &q.prefix}
	if !q.deep {
		in.Delimiter = new("/")
	}
	if q.after != "" {
		in.StartAfter = &q.after
	}
	if q.most > 0 {
		in.MaxKeys = &q.most
	}
	add := func(key *string, size *int64, etag *string) {
		if name, dir := strings.CutSuffix(aws.ToString(key), "/"); fs.ValidPath(name) && name != "." {
			found = append(found, object{store.Entry{Path: "s3://" + *in.Bucket + "/" + name, Bytes: aws.ToInt64(size), Dir: dir}, aws.ToString(etag)})
		}
	}
	for {
		var page *sdk.ListObjectsV2Output
		err := s.do(path, func(r request) (err error) {
			in.Bucket = r.bucket
			if page, err = r.ListObjectsV2(r.ctx, &in); err == nil && page.IsTruncated == nil {
				return web.Again(errors.New("the server's answer is no listing"))
			}
			return err
		})
		if err != nil {
			return nil, false, err
		}
		for _, o := range page.Contents {
			add(o.Key, o.Size, o.ETag)
		}
		for _, p := range page.CommonPrefixes {
			add(p.Prefix, nil, nil)
		}
		if !*page.IsTruncated || q.most > 0 && len(found) > 0 {
			s.recent.note(found)
			return found, *page.IsTruncated, nil
		} else if aws.ToString(page.NextContinuationToken) == aws.ToString(in.ContinuationToken) || page.NextContinuationToken == nil {
			return nil, false, web.Failure(path, "the server's listing does not go on")
		}
		in.ContinuationToken = page.NextContinuationToken
	}
}

// filesBelow returns the sizes of all objects below a directory, by names relative to it.
func (s *Store) filesBelow(dir string) (map[string]int64, error) {
	found, _, err := s.list(dir, query{prefix: below(dir), deep: true})
	files := map[string]int64{}
	for _, o := range found {
		if name, inside := strings.CutPrefix(o.Path, dir+"/"); inside && !o.Dir {
			files[name] = o.Bytes
		}
	}
	return files, err
}

// List implements store.Store.
func (s *Store) List(path string) ([]fs.DirEntry, error) {
	if v, name := s.viewOf(path); v != nil {
		return v.tree.List(name, path)
	}
	path = store.Clean(path)
	found, _, err := s.list(path, query{prefix: below(path)})
	if err != nil {
		return nil, err
	} else if len(found) == 0 && below(path) != "" {
		return nil, store.Missing(path)
	}
	var entries []store.Entry
	for _, o := range found {
		if o.Path != path {
			entries = append(entries, o.Entry)
		}
	}
	return store.Sorted(entries), nil
}

// Stat implements store.Store. One listing finds both an object and a directory of that name.
func (s *Store) Stat(path string) (fs.FileInfo, error) {
	if v, name := s.viewOf(path); v != nil {
		return v.tree.Stat(name, path)
	}
	path = store.Clean(path)
	if o, ok := s.recent.find(path); ok {
		return o.Entry, nil
	}
	_, key := split(path)
	found, more, err := s.list(path, query{prefix: key, most: 20})
	if err != nil {
		return nil, err
	}
	for _, o := range slices.Backward(found) {
		if o.Path == path {
			return o.Entry, nil
		}
	}
	// Keys such as NAME-1 come before NAME/.
	if found = nil; more && key != "" {
		if found, _, err = s.list(path, query{prefix: below(path), most: 1}); err != nil {
			return nil, err
		}
	}
	if len(found) == 0 && key != "" {
		return nil, store.Missing(path)
	}
	return store.Entry{Path: path, Dir: true}, nil
}

// RecentVersion implements store.Remote. It lists the object's neighbours too, which are often opened next.
func (s *Store) RecentVersion(path string) (store.Version, error) {
	path = s.behind(path)
	o, ok := s.recent.find(path)
	if _, key := split(path); !ok && key != "" && !inStaging(path) {
		_, last := utf8.DecodeLastRuneInString(key)
		if _, _, err := s.list(path, query{prefix: below(store.Dir(path)), after: key[:len(key)-last], most: 200}); errors.Is(err, store.ErrUnavailable) {
			return store.Version{}, err
		}
		o, ok = s.recent.find(path)
	}
	if !ok || o.Dir || o.etag == "" {
		return s.Version(path)
	}
	return o.version(), nil
}

// recentListings spares a request for each file of a directory that was just listed. It never says that
// a path is absent, and knows nothing of stagings, which other processes change.
type recentListings struct {
	mu      sync.Mutex
	objects map[string]object
	expires time.Time
}

func inStaging(path string) bool { return strings.Contains(path, "/"+store.InsideStaging) }

func (l *recentListings) note(found []object) {
	const life = 5 * time.Second
	l.mu.Lock()
	defer l.mu.Unlock()
	if time.Now().After(l.expires) {
		l.objects, l.expires = map[string]object{}, time.Now().Add(life)
	}
	for _, o := range found {
		if !inStaging(o.Path) {
			l.objects[o.Path] = o
		}
	}
}

func (l *recentListings) find(path string) (object, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	o, found := l.objects[path]
	return o, found && time.Now().Before(l.expires)
}

func (l *recentListings) forget() {
	l.mu.Lock()
	defer l.mu.Unlock()
	clear(l.objects)
}
