package s3

import (
	"cmp"
	"errors"
	"io/fs"
	"slices"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"

	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/store/web"
)

// A query says what to list.
type query struct {
	prefix string
	// deep lists all keys, and not only those up to the next slash.
	deep    bool
	onePage bool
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
		if !*page.IsTruncated || q.onePage && slices.ContainsFunc(found, func(o object) bool { return !o.Dir }) {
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

// listAround lists the first page of the keys that begin with a path's, and keeps it. One request so tells of the
// object of that name, and of all that lies in the directory of that name.
func (s *Store) listAround(path string) (*listing, error) {
	if known := s.cache.covering(path); known != nil {
		return known, nil
	}
	_, key := split(path)
	found, more, err := s.list(path, query{prefix: key, deep: true, onePage: true})
	if err == nil && more && key != "" && !slices.ContainsFunc(found, func(o object) bool { return strings.HasPrefix(o.Path, path+"/") }) {
		// Keys such as NAME-1 come before NAME/.
		var inside []object
		inside, more, err = s.list(path, query{prefix: below(path), deep: true, onePage: true})
		found = append(found, inside...)
	}
	if err != nil {
		return nil, err
	}
	fresh := &listing{root: path, whole: !more, tree: store.Tree{}, objects: map[string]object{}}
	for _, o := range found {
		if !o.Dir {
			fresh.tree.Add(nameOf(o.Path), o.Bytes)
			fresh.objects[o.Path] = o
		}
	}
	s.cache.keep(fresh)
	return fresh, nil
}

// nameOf returns a path's name in a listing's tree.
func nameOf(path string) string {
	_, key := split(path)
	return cmp.Or(key, ".")
}

// Stat implements store.Store.
func (s *Store) Stat(path string) (fs.FileInfo, error) {
	if v, name := s.viewOf(path); v != nil {
		return v.tree.Stat(name, path)
	}
	known, err := s.listAround(store.Clean(path))
	if err != nil {
		return nil, err
	}
	return known.tree.Stat(nameOf(path), path)
}

// List implements store.Store. It prefers keys to the server's own idea of directories, which on some
// services outlive their last key.
func (s *Store) List(path string) ([]fs.DirEntry, error) {
	if v, name := s.viewOf(path); v != nil {
		return v.tree.List(name, path)
	}
	path = store.Clean(path)
	if known, err := s.listAround(path); err != nil {
		return nil, err
	} else if known.covers(path) {
		return known.tree.List(nameOf(path), path)
	}
	found, _, err := s.list(path, query{prefix: below(path)})
	if err != nil {
		return nil, err
	}
	listed := &listing{root: path, tree: store.Tree{}, objects: map[string]object{}}
	var entries []store.Entry
	for _, o := range found {
		if o.Path != path {
			entries, listed.objects[o.Path] = append(entries, o.Entry), o
		}
		if !o.Dir {
			listed.tree.Add(nameOf(o.Path), o.Bytes)
		}
	}
	s.cache.keep(listed)
	return store.Sorted(entries), nil
}

// RecentVersion implements store.Remote.
func (s *Store) RecentVersion(path string) (store.Version, error) {
	path = s.objectPath(path)
	if known := s.cache.covering(path); known != nil && known.objects[path].etag != "" {
		return known.objects[path].version(), nil
	}
	return s.Version(path)
}
